apiVersion: v1
kind: Service
metadata:
  name: skillgate
  labels: {app.kubernetes.io/name: skillgate}
spec:
  selector: {app.kubernetes.io/name: skillgate}
  ports:
    - {name: http, port: 8080, targetPort: http}
