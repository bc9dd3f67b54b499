"""What lets a job stop anywhere and go on: its partial output, record and lock, and digests of its inputs."""
