//! Debian's Slurm on a [`Cluster`], whose end is also that of the daemons.

use nccl_tests::jobs::succeeds;

use crate::hosts::Cluster;

/// Returns once every host takes jobs. Each claims 8 cores and 8 GPUs.
pub fn start(cluster: &Cluster) {
    let hosts = Vec::from_iter(cluster.hosts());
    let (nodes, home) = (hosts.join(","), cluster.folder().display());
    let settings = format!(
        "ClusterName=test
         SlurmctldHost=node1
         SlurmUser=root
         MailProg=/bin/true
         StateSaveLocation=/run/slurm-state
         SlurmdSpoolDir=/run/slurm-%n
         SlurmdPidFile=/run/slurmd-%n.pid
         SlurmctldLogFile={home}/slurmctld.log
         SlurmdLogFile={home}/slurmd-%n.log
         SlurmdParameters=config_overrides
         SchedulerParameters=batch_sched_delay=0
         MessageTimeout=60
         ProctrackType=proctrack/linuxproc
         SelectType=select/cons_tres
         SelectTypeParameters=CR_CPU
         GresTypes=gpu
         NodeName={nodes} CPUs=8 Gres=gpu:8
         PartitionName=all Nodes=ALL Default=YES
        "
    );
    cluster.write("slurm.conf", &settings);
    cluster.write(
        "gres.conf",
        "Name=gpu File=/run/gpu[0-7] Flags=nvidia_gpu_env\n",
    );
    // No cgroup is used, but the plugin for version 2 would not start without systemd.
    cluster.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n");
    succeeds(&mut cluster.shell(
        "node1",
        &format!(
            "mount -t tmpfs settings /etc/slurm
             cp *.conf /etc/slurm
             for gpu in $(seq 0 7); do cp -a /dev/null /run/gpu$gpu; done
             mkdir /run/munge /run/slurm-state
             mungekey --create --keyfile /run/munge/key
             munged --key-file /run/munge/key --seed-file /run/munge/seed --log-file \"$HOME/munged.log\"
             slurmctld
             for host in {}; do on $host slurmd; done
             until [ \"$(sinfo --noheader --format %t)\" = idle ]; do sleep 0.2; done",
            hosts.join(" ")
        ),
    ));
}

/// A command that submits `script` with `options`, waits for it and prints its output.
pub fn batch(cluster: &Cluster, script: &str, options: &str) -> String {
    cluster.write("job.sh", script);
    format!("sbatch --wait --output job.log {options} job.sh; cat job.log")
}
