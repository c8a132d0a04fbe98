//! Runs a test's ranks as processes: each is this binary, running the same test again.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    process::{self, Child, Command, Stdio},
    sync::mpsc::{Receiver, channel},
    thread,
};

use nccl_host::Placement;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::support::PATIENCE;

const IS_RANK: &str = "HOST_TEST_IS_RANK";
const SAYS: &str = "rank says: ";

/// In a rank's process, runs `main` and exits. In the test's own, does nothing.
pub fn as_rank(main: impl FnOnce(Placement)) {
    if env::var_os(IS_RANK).is_some() {
        main(Placement::from_env().unwrap());
        process::exit(0);
    }
}

/// A rank tells the test something.
pub fn say(text: impl std::fmt::Display) {
    println!("\n{SAYS}{text}");
}

/// A rank waits for [`Job::release`].
pub fn pause() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

/// The command for one rank of the running test, behind the words of a `launcher`.
pub fn rank_command(launcher: &[&str]) -> Command {
    let (program, test) = (env::current_exe().unwrap(), thread::current());
    let own = [
        program.to_str().unwrap(),
        "--exact",
        test.name().unwrap(),
        "--nocapture",
    ];
    let words = [launcher, &own, &["--include-ignored"]].concat();
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .env(IS_RANK, "1")
        .env("NCCL_SOCKET_IFNAME", "lo");
    command
}

pub struct Job {
    processes: Vec<(Child, Receiver<String>)>,
}

impl Job {
    /// Starts `size` ranks as `nccl run` would.
    pub fn start(size: usize) -> Self {
        let secret = fastrand::u128(..).to_string();
        Self::spawn((0..size).map(|rank| {
            let mut command = rank_command(&[]);
            command
                .env("NCCL_RS_RANK", rank.to_string())
                .env("NCCL_RS_SIZE", size.to_string());
            command.env("NCCL_RS_SECRET", &secret);
            command
        }))
    }

    pub fn spawn(commands: impl IntoIterator<Item = Command>) -> Self {
        let spawn = |mut command: Command| {
            let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
            let mut child = spawned.unwrap_or_else(|error| panic!("{command:?}: {error}"));
            let lines = BufReader::new(child.stdout.take().unwrap())
                .lines()
                .map_while(Result::ok);
            let (sender, said) = channel();
            thread::spawn(move || {
                let texts = lines.filter_map(|line| Some(line.split_once(SAYS)?.1.to_owned()));
                texts.for_each(|text| drop(sender.send(text)));
            });
            (child, said)
        };
        Self {
            processes: commands.into_iter().map(spawn).collect(),
        }
    }

    #[track_caller]
    pub fn hear(&self, rank: usize) -> String {
        let said = self.processes[rank].1.recv_timeout(PATIENCE);
        said.unwrap_or_else(|error| panic!("rank {rank} said nothing: {error}"))
    }

    #[track_caller]
    pub fn expect(&self, ranks: impl IntoIterator<Item = usize>, part: &str) {
        for rank in ranks {
            let said = self.hear(rank);
            assert!(
                said.contains(part),
                "rank {rank} said {said:?}, not {part:?}"
            );
        }
    }

    pub fn release(&mut self, ranks: impl IntoIterator<Item = usize>) {
        for rank in ranks {
            writeln!(self.processes[rank].0.stdin.as_mut().unwrap()).unwrap();
        }
    }

    pub fn pid(&self, rank: usize) -> u32 {
        self.processes[rank].0.id()
    }

    pub fn kill(&mut self, rank: usize) {
        self.processes[rank].0.kill().unwrap();
        self.processes[rank].0.wait().unwrap();
    }

    pub fn stop(&self, rank: usize) {
        let pid = Pid::from_child(&self.processes[rank].0);
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    }

    pub fn resume(&self, rank: usize) {
        kill_process(Pid::from_child(&self.processes[rank].0), Signal::CONT).unwrap();
    }

    #[track_caller]
    pub fn finish(&mut self, ranks: impl IntoIterator<Item = usize>) {
        for rank in ranks {
            let status = crate::support::eventually(|| self.processes[rank].0.try_wait().unwrap());
            assert!(status.success(), "rank {rank} ended with {status}");
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for (child, _) in &mut self.processes {
            let _ = child.kill();
        }
        for (child, _) in &mut self.processes {
            let _ = child.wait();
        }
    }
}
