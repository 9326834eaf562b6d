# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - scaling.yaml
images:
  - name: slotline
    newName: registry.example.com/slotline # where you pushed the image
    newTag: 0.2.0
