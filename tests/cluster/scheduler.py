"""A SLURM of two nodes with four make-believe GPUs each, on a host that has only loopback."""

import re

from hosts import Host, wait_until

NODES = {"node1": "127.0.0.1", "node2": "127.0.0.1"}

_SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=/run/munge.socket,cred_expire=5
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/%n
TmpFS=/run/%n
SlurmctldPidFile=/run/controller.pid
SlurmdPidFile=/run/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=DEFAULT Sockets=2 CoresPerSocket=4 ThreadsPerCore=1 Gres=gpu:4
NodeName=node1 Port=6821
NodeName=node2 Port=6822
PartitionName=main Nodes=ALL Default=YES
PartitionName=other Nodes=ALL
"""
_GPUS = "Name=gpu File=/dev/shm/gpu[0-1] Cores=0-3\nName=gpu File=/dev/shm/gpu[2-3] Cores=4-7\n"
_START = """
set -e
mount -t tmpfs -o mode=755 none /run
for gpu in 0 1 2 3; do mknod /dev/shm/gpu$gpu c 1 3; done
ip address add 127.0.0.2/8 dev lo
mungekey --keyfile /run/munge.key
munged --key-file /run/munge.key --socket /run/munge.socket --pid-file /run/munge.pid --seed-file /run/munge.seed \
    --log-file /run/munge.log
slurmctld
for node in node1 node2; do unshare --uts sh -c "hostname $node && slurmd -N $node"; done
"""


class Scheduler(Host):
    def __init__(self, folder):
        super().__init__("localhost", folder, NODES)
        (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder))
        (folder / "gres.conf").write_text(_GPUS)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.environment |= {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "OMPI_MCA_oob_tcp_if_include": "lo",
        }

    def start(self):
        assert re.findall(r"^\d+: (\w+)", self.run("ip", "-o", "link", "show", "up").stdout, re.M) == ["lo"]
        self.run("bash", "-c", _START)
        wait_until(lambda: not self.run("srun", "-I", "-N2", "true", status=None).returncode, "SLURM to start", 60)

    def await_idle_nodes(self):
        """A job holds its nodes for a moment after it ends, and the next would then be put on others."""
        wait_until(lambda: not self.run("squeue", "--noheader").stdout, "the queue to empty")

    def srun(self, *arguments, **keywords):
        self.await_idle_nodes()
        return self.run("srun", *arguments, **keywords)

    def submit(self, *arguments, cwd, submitter="sbatch", environment=None):
        done = self.run(submitter, "--parsable", "--output=job.log", *arguments, cwd=cwd, environment=environment)
        return done.stdout.strip()

    def fields(self, job):
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job).stdout))

    def finish(self, job, cwd, status=0):
        """The job's log."""
        wait_until(lambda: not self.run("squeue", "--noheader", f"--jobs={job}").stdout, f"job {job}", 300)
        log = (cwd / "job.log").read_text()
        assert self.fields(job)["ExitCode"] == f"{status}:0", log
        return log

    def batch(self, *arguments, cwd, status=0, **keywords):
        return self.finish(self.submit(*arguments, cwd=cwd, **keywords), cwd, status)
