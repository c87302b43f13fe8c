# One node's GPUs. A pre-empted pod saves on SIGTERM, and its successor goes on from there.
#   kubectl create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: batch/v1
kind: Job
metadata:
  name: shardflow-train
spec:
  backoffLimit: 20
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
      containers:
        - name: train
          image: shardflow # your own push of docker/Dockerfile
          command: [torchrun, --nproc-per-node, gpu, examples/classify.py]
          args: [s3://bucket/train, s3://bucket/val, --checkpoint, s3://bucket/last.pt]
          envFrom:
            - secretRef: { name: s3 }
          resources:
            limits: { nvidia.com/gpu: 4, cpu: 32, memory: 64Gi }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm } # for NCCL; shardflow needs none
      volumes:
        - name: shm
          emptyDir: { medium: Memory }
