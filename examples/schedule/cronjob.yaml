# kubectl create configmap sl-tracker-refit --from-file=refit.toml
# kubectl create secret generic mlflow --from-env-file=mlflow.env
# kubectl apply -f cronjob.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: sl-tracker-refit
spec:
  schedule: "*/30 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A retry would find nothing changed and exit 0, hiding an exit 3.
      backoffLimit: 0
      activeDeadlineSeconds: 1500
      template:
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
          containers:
            - name: refit
              # Any Python image with this package installed; it needs no torch.
              image: registry.example.com/sl-tracker:latest
              command: ["sl-tracker", "refit", "--config", "/etc/sl-tracker/refit.toml"]
              envFrom:
                - secretRef:
                    name: mlflow
              env:
                - name: MPLCONFIGDIR
                  value: /tmp/matplotlib
              resources:
                requests:
                  cpu: 500m
                  memory: 1Gi
              volumeMounts:
                - name: settings
                  mountPath: /etc/sl-tracker
                  readOnly: true
          volumes:
            - name: settings
              configMap:
                name: sl-tracker-refit
