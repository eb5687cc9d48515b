# UNTESTED: this has never run on a cluster.
# It needs an image with Halograph, and a ReadWriteMany claim `graphs` that holds the store.
apiVersion: v1
kind: Service
metadata:
  name: halograph
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: halograph
---
apiVersion: batch/v1
kind: Job
metadata:
  name: halograph
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 10
  template:
    spec:
      subdomain: halograph
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: worker
          image: YOUR_IMAGE
          command:
            - torchrun
            - --nnodes=3
            - --nproc-per-node=1
            - --max-restarts=10
            - --rdzv-backend=c10d
            - --rdzv-endpoint=halograph-0.halograph:29400
            - -m
            - halograph
            - train
            - /graphs/store
            - --out=/graphs/run
            - --resume
          volumeMounts:
            - name: graphs
              mountPath: /graphs
      volumes:
        - name: graphs
          persistentVolumeClaim:
            claimName: graphs
