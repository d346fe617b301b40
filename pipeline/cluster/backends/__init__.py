"""The ways to start nodes and connect them: processes, torch.distributed, Ray and SLURM."""
