# The Service has no address of its own, so its name resolves to every ready pod.
apiVersion: v1
kind: Service
metadata:
  name: engines
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: engine }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
# Replace this with your own engines. They need the label, the port and the key.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 1, maxSurge: 0 } # an update needs no spare GPU
  selector:
    matchLabels: { app.kubernetes.io/name: engine }
  template:
    metadata:
      labels: { app.kubernetes.io/name: engine }
    spec:
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          command: [vllm, serve]
          args: [Qwen/Qwen3-8B, --host=0.0.0.0, --port=8000]
          ports:
            - { name: http, containerPort: 8000 }
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: { name: thinkproxy, key: engine-key }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
          # The first start downloads the model.
          startupProbe:
            httpGet: { path: /health, port: http }
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # The address leaves DNS and its caches, and open replies finish. Those that are left fail over.
            preStop:
              sleep: { seconds: 120 }
          resources:
            requests: { cpu: "4", memory: 24Gi }
            limits: { nvidia.com/gpu: "1" }
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: engine
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: engine }
---
# An engine's key does not guard all its routes. Add your Prometheus here if it scrapes the engines.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engine
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: engine }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: thinkproxy }
