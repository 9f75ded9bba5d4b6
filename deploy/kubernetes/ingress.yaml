# Only the APIs are published. /metrics names every caller and engine, and stays inside the cluster.
# Set your controller to take bodies of 64 MiB and to wait 30 minutes for a reply.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: thinkproxy
spec:
  tls:
    - hosts: [llm.example.com]
      secretName: thinkproxy-tls
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: { name: thinkproxy, port: { name: http } }
          - path: /tokenize
            pathType: Exact
            backend:
              service: { name: thinkproxy, port: { name: http } }
          - path: /detokenize
            pathType: Exact
            backend:
              service: { name: thinkproxy, port: { name: http } }
