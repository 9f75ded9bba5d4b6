# One Redis that keeps nothing on disk. If it restarts, stored state is lost and requests are still served.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  replicas: 1
  strategy: { type: Recreate } # two at once would each hold a part of the state
  selector:
    matchLabels: { app.kubernetes.io/name: redis }
  template:
    metadata:
      labels: { app.kubernetes.io/name: redis }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: redis
          image: redis:8-alpine
          command: [redis-server]
          args: [--requirepass, $(REDIS_PASSWORD), --save, "", --maxmemory, 1536mb, --maxmemory-policy, noeviction]
          ports:
            - { name: redis, containerPort: 6379 }
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: thinkproxy, key: redis-password }
          readinessProbe:
            tcpSocket: { port: redis }
            periodSeconds: 5
          # Running streams are stored to their end in a full Redis, so the limit is above maxmemory.
          resources:
            requests: { cpu: 500m, memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: { app.kubernetes.io/name: redis }
  ports:
    - { name: redis, port: 6379, targetPort: redis }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: redis }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: thinkproxy }
