//! Launchers' variables.

use nccl_host::{Error, Launcher, Placement};

const OURS: &str = "NCCL_RS_RANK=1 NCCL_RS_SIZE=2 NCCL_RS_LOCAL_RANK=1 NCCL_RS_LOCAL_SIZE=2";
const TORCHRUN: &str =
    "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=2 \
    OMPI_COMM_WORLD_LOCAL_SIZE=4";
const HYDRA: &str = "PMI_RANK=3 PMI_SIZE=6 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=3";
const SBATCH: &str = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16";
const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_LOCALID=1 PMI_RANK=9 \
    SLURM_STEP_NUM_TASKS=16 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[03-04]";

fn place(environments: &[&str]) -> Result<Placement, Error> {
    let words = environments.iter().flat_map(|text| text.split_whitespace());
    Placement::from_vars(words.map(|word| word.split_once('=').unwrap()))
}

#[test]
fn the_innermost_launcher_decides() {
    use Launcher::*;
    for (environments, expected) in [
        (&[][..], (Alone, 0, 1, 0)),
        (&["NCCL_RS_RANK= WORLD_SIZE=4"], (Alone, 0, 1, 0)),
        (&[SBATCH], (Alone, 0, 1, 0)),
        (&[SRUN, "SLURM_STEP_ID=4294967290"], (Alone, 0, 1, 0)),
        (
            &[SRUN, "SLURM_PTY_PORT=5 SLURM_TASK_PID=0"],
            (Slurm, 9, 16, 1),
        ),
        (&[SRUN], (Slurm, 9, 16, 1)),
        (&[SBATCH, OPEN_MPI], (OpenMpi, 2, 4, 2)),
        (&[SRUN, OPEN_MPI], (OpenMpi, 2, 4, 2)),
        (&[SRUN, HYDRA, "NCCL_RS_ADDR=head"], (Mpich, 3, 6, 0)),
        (&[SRUN, TORCHRUN], (Torchrun, 5, 8, 1)),
        (&[OPEN_MPI, TORCHRUN], (Torchrun, 5, 8, 1)),
        (&[SRUN, OURS, "NCCL_RS_SECRET=s"], (NcclRun, 1, 2, 1)),
    ] {
        let p = place(environments).unwrap();
        assert_eq!(
            (p.launcher, p.rank, p.size, p.local_rank),
            expected,
            "{environments:?}"
        );
    }
}

#[test]
fn only_a_job_on_several_hosts_has_an_address() {
    for (environments, address) in [
        (&[SRUN][..], "\"gpu03\", port: None"),
        (&[TORCHRUN], "\"head\", port: None"),
        (
            &[TORCHRUN, "NCCL_RS_ADDR=other:9"],
            "\"other\", port: Some(9)",
        ),
        (&[TORCHRUN, "LOCAL_WORLD_SIZE=8"], "address: None"),
        (&[OPEN_MPI, "NCCL_RS_ADDR=head"], "address: None"),
    ] {
        let shown = format!("{:?}", place(environments).unwrap());
        assert!(shown.contains(address), "{shown}");
    }
}

#[test]
fn the_device_suits_what_the_task_sees() {
    let placement = place(&[OPEN_MPI]).unwrap();
    assert_eq!(
        [8, 2, 1, 0].map(|visible| placement.device(visible)),
        [2, 0, 0, 0]
    );
}

#[test]
fn a_bad_environment_is_named() {
    for (environments, message) in [
        (&[HYDRA][..], "NCCL_RS_ADDR is not set"),
        (
            &[HYDRA, "NCCL_RS_ADDR=head:x"],
            "NCCL_RS_ADDR is \"head:x\"",
        ),
        (&[OURS], "NCCL_RS_SECRET is not set"),
        (
            &["NCCL_RS_RANK=0"],
            "NCCL_RS_SIZE is not set, but NCCL_RS_RANK is",
        ),
        (
            &[OURS, "NCCL_RS_RANK=2"],
            "NCCL_RS_RANK is 2, but NCCL_RS_SIZE is only 2",
        ),
        (
            &[OURS, "NCCL_RS_RANK=-1"],
            "NCCL_RS_RANK is \"-1\", not a whole number",
        ),
        (
            &[OURS, "NCCL_RS_SIZE=9999999999"],
            "NCCL_RS_SIZE is 9999999999, but",
        ),
        (&["NCCL_RS_PORT_RANGE=9-1"], "NCCL_RS_PORT_RANGE is \"9-1\""),
    ] {
        let error = place(environments).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn a_program_typed_into_the_shell_of_srun_is_alone() {
    let terminal = std::fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/ptmx")
        .unwrap();
    rustix::pty::unlockpt(&terminal).unwrap();
    let flags = rustix::pty::OpenptFlags::RDWR | rustix::pty::OpenptFlags::NOCTTY;
    let input = rustix::pty::ioctl_tiocgptpeer(&terminal, flags).unwrap();
    let mut shell = std::process::Command::new("sleep")
        .arg("60")
        .stdin(input)
        .spawn()
        .unwrap();
    let placement = place(&[
        SRUN,
        &format!("SLURM_PTY_PORT=5 SLURM_TASK_PID={}", shell.id()),
    ]);
    shell.kill().unwrap();
    shell.wait().unwrap();
    assert_eq!(placement.unwrap().launcher, Launcher::Alone);
}
