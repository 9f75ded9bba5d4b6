# docs/guides/kubernetes.md says how to apply this, and which secret to create first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: thinkproxy
resources:
  - proxy.yaml
  - redis.yaml
  - engines.yaml
  - ingress.yaml
# The map's name gets a hash of the file, so a change to the file rolls the replicas.
configMapGenerator:
  - name: thinkproxy
    files: [thinkproxy.toml]
images:
  - name: thinkproxy
    newName: registry.example.com/thinkproxy # build it from the Dockerfile, and push it to your registry
    newTag: 0.1.0
