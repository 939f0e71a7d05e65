# Every replica reads this volume, so its storage class must be a shared one, such as NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: skillgate-skills
  labels: {app.kubernetes.io/name: skillgate}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
