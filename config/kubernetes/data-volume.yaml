# Every replica writes to this volume as user 10001, so its storage class must be a shared one, such as NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: skillgate-data
  labels: {app.kubernetes.io/name: skillgate}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
