# kubectl apply -k config/kubernetes, after creating the Secret `skillgate`. See docs/reference/operations/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - data-volume.yaml
  - deployment.yaml
  - disruption-budget.yaml
  - service.yaml
  - skills-volume.yaml
# The generated name holds a hash of the file, so editing it rolls the pods.
configMapGenerator:
  - name: skillgate
    files: [skillgate.yaml]
images:
  - name: skillgate
    newName: registry.example/skillgate
    newTag: 0.1.0
