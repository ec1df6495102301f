apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: chain
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 5Gi}
