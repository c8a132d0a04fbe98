//! The variables that each launcher sets, and which launcher is the innermost.

use super::ancestry::Ancestor;
use crate::{Error, vars::Vars};

/// Slurm numbers its batch, interactive and external steps from here up.
const SLURM_SPECIAL_STEPS: u32 = 0xffff_fff0;

/// What started a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// `nccl run`, or anything that sets its variables.
    NcclRun,
    /// `torchrun`, or anything that sets its variables.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// Hydra, the `mpirun` of MPICH and its relatives.
    Mpich,
    /// Slurm's `srun`.
    Slurm,
    /// None: the process is a job of one rank.
    Alone,
}

/// The names of one launcher's variables.
pub(super) struct Dialect {
    pub launcher: Launcher,
    /// Set by this launcher and no other.
    pub sign: &'static str,
    pub rank: &'static str,
    pub size: &'static str,
    pub local_rank: &'static str,
    /// The ranks on this host; for Slurm, the number of hosts.
    spread: &'static str,
    /// Together these tell one run from another.
    job: &'static [&'static str],
}

/// In the order in which they are usually nested, innermost first.
const DIALECTS: [Dialect; 5] = [
    Dialect {
        launcher: Launcher::NcclRun,
        sign: "NCCL_RS_RANK",
        rank: "NCCL_RS_RANK",
        size: "NCCL_RS_SIZE",
        local_rank: "NCCL_RS_LOCAL_RANK",
        spread: "NCCL_RS_LOCAL_SIZE",
        job: &[],
    },
    Dialect {
        launcher: Launcher::Torchrun,
        sign: "WORLD_SIZE",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        spread: "LOCAL_WORLD_SIZE",
        // Not TORCHELASTIC_RESTART_COUNT: each host's agent counts its own restarts.
        job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    },
    Dialect {
        launcher: Launcher::OpenMpi,
        sign: "OMPI_COMM_WORLD_RANK",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        spread: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Dialect {
        launcher: Launcher::Mpich,
        // Slurm's PMI plugin sets PMI_RANK too.
        sign: "MPI_LOCALRANKID",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        spread: "MPI_LOCALNRANKS",
        job: &[],
    },
    Dialect {
        launcher: Launcher::Slurm,
        // A batch script has SLURM_PROCID and SLURM_NTASKS too, but is no step.
        sign: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        spread: "SLURM_STEP_NUM_NODES",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"],
    },
];

/// Of the launchers whose variables are set, the one whose variables the fewest ancestors share.
pub(super) fn innermost(vars: &Vars, ancestors: &[Ancestor]) -> Option<&'static Dialect> {
    let present = DIALECTS.iter().filter(|dialect| dialect.is_in(vars));
    present.min_by_key(|dialect| {
        let names = [dialect.sign, dialect.rank, dialect.size];
        let inherited = |ancestor: &&Ancestor| {
            names
                .iter()
                .chain(dialect.job)
                .all(|name| ancestor.vars.get(name) == vars.get(name))
        };
        ancestors.iter().take_while(inherited).count()
    })
}

impl Dialect {
    fn is_in(&self, vars: &Vars) -> bool {
        vars.get(self.sign).is_some()
            && match self.launcher {
                // Its names are too plain to trust one alone.
                Launcher::Torchrun => vars.get("RANK").and(vars.get("MASTER_PORT")).is_some(),
                Launcher::Slurm => !is_slurm_shell(vars),
                _ => true,
            }
    }

    /// Whether the job is on several hosts, if the launcher says.
    pub fn spans_hosts(&self, vars: &Vars, size: usize) -> Result<Option<bool>, Error> {
        Ok(vars.number(self.spread)?.map(|spread| match self.launcher {
            Launcher::Slurm => spread > 1,
            _ => spread < size,
        }))
    }

    pub fn job_identity<'a>(&self, vars: &'a Vars, ancestors: &'a [Ancestor]) -> Vec<&'a str> {
        let mut parts = vec![self.sign];
        parts.extend(
            self.job
                .iter()
                .map(|name| vars.get(name).unwrap_or_default()),
        );
        if self.launcher == Launcher::Mpich {
            // Hydra sets no job id, but its proxy on each host is told where `mpirun` listens.
            let mut arguments = ancestors.iter().flat_map(|ancestor| &ancestor.arguments);
            if arguments.any(|word| word == "--control-port") {
                parts.extend(arguments.next().map(String::as_str));
            }
        }
        parts
    }
}

/// Whether this process was typed into the shell of `salloc` or `srun --pty`.
fn is_slurm_shell(vars: &Vars) -> bool {
    let number = |name| vars.get(name).and_then(|text| text.parse::<u32>().ok());
    // A step started from such a shell inherits SLURM_PTY_PORT, but its tasks get no terminal.
    let has_terminal = |task: u32| {
        let input = std::fs::read_link(format!("/proc/{task}/fd/0"));
        input.is_ok_and(|path| path.starts_with("/dev/pts"))
    };
    let under_terminal_task = vars.get("SLURM_PTY_PORT").is_some()
        && number("SLURM_TASK_PID")
            .is_some_and(|task| task != std::process::id() && has_terminal(task));
    under_terminal_task || number("SLURM_STEP_ID").is_none_or(|step| step >= SLURM_SPECIAL_STEPS)
}
