# See docs/deploy.md. The Secret feedline-key is not here, so that no key lies in the repository.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: feedline
images:
  - name: feedline
    newName: registry.example.com/feedline # Where you pushed the Dockerfile's image.
    newTag: 0.2.0
resources: # Add example-trainers.yaml to see a job run.
  - namespace.yaml
  - dispatcher.yaml
  - workers.yaml
  - autoscaler.yaml
