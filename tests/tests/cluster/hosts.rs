//! Hosts that have names and networks of their own, and reach nothing but each other.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nccl_tests::jobs::{bounded, on_simulator, program, succeeds};
use tempfile::TempDir;

const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
/// Runs its other arguments on the host that the first names.
const ON: &str = r#"host=$1; shift
exec nsenter --net="/run/netns/$host" --uts="/run/uts/$host" "$@""#;
/// As after a real login, nothing of the caller's environment arrives.
const SSH: &str = r#"while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
exec on "$host" env -i sh -c ". /run/login; $*""#;

/// Hosts that share their files and one table of processes.
pub struct Cluster {
    /// Each one's name and address.
    hosts: &'static [(&'static str, &'static str)],
    /// Its child is the first process of the table. When that ends, the kernel ends the rest.
    holder: Child,
    folder: TempDir,
}

impl Cluster {
    /// `node1`, with no interface but loopback.
    pub fn of_one_host() -> Self {
        // With 127.0.0.1 alone, the resolver takes the host to have no IPv4.
        Self::new(
            &[("node1", "127.0.0.2")],
            "ip -n node1 addr add 127.0.0.2/8 dev lo",
        )
    }

    /// `node1` and `node2`, with a cable between them.
    pub fn of_two_hosts() -> Self {
        Self::new(
            &[("node1", "198.51.100.1"), ("node2", "198.51.100.2")],
            "ip link add eth0 netns node1 type veth peer name eth0 netns node2
             for n in 1 2; do
                 ip -n node$n addr add 198.51.100.$n/24 dev eth0
                 ip -n node$n link set eth0 up
             done
             for n in 1 2; do
                 until ip -n node$n link show eth0 | grep -q 'state UP'; do sleep 0.1; done
             done",
        )
    }

    fn new(hosts: &'static [(&'static str, &'static str)], wiring: &str) -> Self {
        assert!(on_simulator(), "these hosts have only simulated GPUs");
        let mut holder = Command::new("unshare")
            .args(["--net", "--pid", "--fork", "--kill-child", "--mount-proc"])
            .args(["sh", "-ec", "mount -t tmpfs run /run; echo up; read -r _"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let said = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        assert!(said.is_some(), "cannot make namespaces");
        let folder = tempfile::tempdir().unwrap();
        let cluster = Self {
            hosts,
            holder,
            folder,
        };
        cluster.furnish();

        let mut script = String::from(
            "mkdir /run/uts /run/simulator
             cp login /run
             mount --bind hosts /etc/hosts
             ",
        );
        for host in cluster.hosts() {
            script += &format!(
                "ip netns add {host}
                 ip -n {host} link set lo up
                 touch /run/uts/{host}
                 unshare --uts=/run/uts/{host} hostname {host}
                 "
            );
        }
        succeeds(cluster.enter().args(["sh", "-ec", &(script + wiring)]));
        cluster
    }

    /// Makes the files that all hosts see.
    fn furnish(&self) {
        let mut names = String::from("127.0.0.1 localhost\n");
        for (host, address) in self.hosts {
            names += &format!("{address} {host}\n");
        }
        self.write("hosts", &names);
        let export = |(name, value): (_, String)| {
            format!("export {name}='{}'\n", value.replace('\'', r"'\''"))
        };
        self.write("login", &self.login().map(export).concat());
        self.add_program("on", ON);
        self.add_program("ssh", SSH);
        symlink(program("all_reduce"), self.folder().join("train")).unwrap();
    }

    /// The whole environment of a user who has just logged in.
    fn login(&self) -> [(&'static str, String); 7] {
        let inherit = |name| (name, std::env::var(name).expect(name));
        let (_, programs) = inherit("NCCL_RS_TEST_BIN");
        let folder = self.folder().display();
        [
            ("PATH", format!("{folder}:{programs}:{SYSTEM_PATH}")),
            ("HOME", folder.to_string()),
            ("TMPDIR", folder.to_string()),
            ("NCCL_RS_TIMEOUT", "120".into()),
            ("NCCL_SIM_SOCKET_DIR", "/run/simulator".into()),
            inherit("NCCL_RS_LIBRARY"),
            inherit("LD_LIBRARY_PATH"),
        ]
    }

    fn enter(&self) -> Command {
        let namespaces = format!("/proc/{}/ns", self.holder.id());
        let mut command = bounded("nsenter");
        command
            .arg(format!("--net={namespaces}/net"))
            .arg(format!("--mount={namespaces}/mnt"))
            .arg(format!("--pid={namespaces}/pid_for_children"))
            .args(["env", "--chdir"])
            .arg(self.folder())
            .env_clear()
            .envs(self.login());
        command
    }

    pub fn hosts(&self) -> impl Iterator<Item = &'static str> {
        self.hosts.iter().map(|&(name, _)| name)
    }

    /// The user's home, where commands start and `./train` is the first program.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder().join(name);
        fs::write(&path, text).unwrap();
        path
    }

    /// Puts a shell script on every host's `PATH`.
    pub fn add_program(&self, name: &str, script: &str) {
        let path = self.write(name, &format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn shell(&self, host: &str, script: &str) -> Command {
        let mut command = self.enter();
        command.args(["on", host, "sh", "-ec", script]);
        command
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes the first process's input, which ends it. So does the death of the test.
        let _ = self.holder.wait();
        if std::thread::panicking() {
            let files = self.folder().read_dir().into_iter().flatten().flatten();
            for log in files.map(|file| file.path()) {
                if log.extension().is_some_and(|kind| kind == "log") {
                    let text = fs::read_to_string(&log).unwrap_or_default();
                    eprintln!("--- {}\n{text}", log.display());
                }
            }
        }
    }
}
