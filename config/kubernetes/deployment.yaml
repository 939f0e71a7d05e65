apiVersion: apps/v1
kind: Deployment
metadata:
  name: skillgate
  labels: {app.kubernetes.io/name: skillgate}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: skillgate}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: skillgate}
    spec:
      # `http.shutdown_delay` plus `http.drain_timeout`, and time to record the last calls.
      terminationGracePeriodSeconds: 80
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each new pod would first change the group of every file on the `data` volume.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: skillgate}
      containers:
        - name: skillgate
          image: skillgate
          args: [serve, --config, /config/skillgate.yaml]
          ports:
            - {name: http, containerPort: 8080}
          env:
            - name: SKILLGATE_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: skillgate, key: database-url}
            - name: SKILLGATE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: skillgate, key: admin-key}
            - name: SKILLGATE_FINGERPRINT_KEY
              valueFrom:
                # A database that has served without this key has generated its own, and refuses any other.
                secretKeyRef: {name: skillgate, key: fingerprint-key, optional: true}
            # The root of the `state` volume. A directory between it and the `data` mount would belong to root.
            - name: SKILLGATE_STATE_DIR
              value: /var/lib/skillgate
            - name: SKILLGATE_REPLICA
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          # Allows five minutes for migrations.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          # /healthz ignores the database, so an outage there restarts no pod.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 6
            failureThreshold: 2
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            # docs/reference/operations/capacity.md has the sum: the gateway with its routing model, and `workers.max` workers.
            limits: {memory: 2560Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: skills, mountPath: /skills, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: state, mountPath: /var/lib/skillgate}
            - {name: data, mountPath: /var/lib/skillgate/data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: skillgate}
        - name: skills
          persistentVolumeClaim: {claimName: skillgate-skills, readOnly: true}
        # Files for the `secrets` setting, and the database's CA certificate.
        - name: secrets
          secret: {secretName: skillgate-files, optional: true}
        # Snapshots and environments are rebuilt on a new pod.
        - name: state
          emptyDir: {sizeLimit: 10Gi}
        # Every skill's `data_dir`, which all replicas share and which outlives them.
        - name: data
          persistentVolumeClaim: {claimName: skillgate-data}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
