//! `nccl run` on several hosts, each played by a command on this one, over loopback.

mod common;

use std::collections::HashSet;
use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command};

use common::{Ended, Scratch, finish, run, wait_until};
use nccl_cli::fetch::{Cache, Release};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// One host's command. The scratch folder's random name is the job's secret.
fn command(scratch: &Scratch, options: &str, script: &str) -> Command {
    let mut command = scratch.nccl(&["run"]);
    command
        .args(options.split(' '))
        .args(["sh", "-c", script])
        .env("NCCL_RS_SECRET", scratch.join(""))
        .envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_RS_TIMEOUT", "120")]);
    command
}

fn host(scratch: &Scratch, [node, nodes, ranks]: [usize; 3], script: &str) -> Command {
    let options = format!("--nodes {nodes} --node-rank {node} --addr 127.0.0.1 -n {ranks}");
    command(scratch, &options, script)
}

fn together<const N: usize>(hosts: [Command; N]) -> [Ended; N] {
    hosts.map(|mut host| host.spawn().unwrap()).map(finish)
}

/// Starts a host, and returns once it waits for the others.
fn waiting(scratch: &Scratch, mut host: Command) -> Child {
    let log = scratch.join("log");
    let child = host.stderr(File::create(&log).unwrap()).spawn().unwrap();
    wait_until("the host waits", || {
        fs::read_to_string(&log).unwrap().contains("waiting")
    });
    child
}

#[test]
fn ranks_and_tags_are_numbered_over_the_job() {
    let scratch = Scratch::new();
    let script =
        "echo $NCCL_RS_RANK $NCCL_RS_SIZE $NCCL_RS_LOCAL_RANK $NCCL_RS_LOCAL_SIZE $NCCL_RS_ADDR";
    let mut hosts = [
        "--nodes 3 --node-rank 0 --addr 127.0.0.1 -n 2",
        "--nnodes=3 --node_rank=1 --master_addr=127.0.0.1 --nproc_per_node=2",
        "--nnodes 3 --node-rank 2 --master-addr= --nproc-per-node 2",
    ]
    .map(|options| command(&scratch, &format!("{options} --tag-output"), script));
    hosts[2].env("NCCL_RS_ADDR", " 127.0.0.1 ");
    for (node, ended) in together(hosts).into_iter().enumerate() {
        let line = |local| format!("[{0}] {0} 6 {local} 2 127.0.0.1", 2 * node + local);
        assert_eq!(ended.expect(0, &[]).sorted_lines(), [0, 1].map(line));
    }
}

#[test]
fn ranks_get_one_secret_that_is_new_for_each_job() {
    let scratch = Scratch::new();
    let secret = || {
        let hosts = [0, 1].map(|node| host(&scratch, [node, 2, 1], "echo $NCCL_RS_SECRET"));
        let [first, second] = together(hosts).map(|ended| ended.expect(0, &[]).stdout);
        assert_eq!(first, second);
        first
    };
    assert_ne!(secret(), secret());
}

#[test]
fn a_port_in_the_address_is_free_again_for_rank_0() {
    let scratch = Scratch::new();
    // No other test uses this loopback address, so none can take the port meanwhile.
    let free = TcpListener::bind("127.0.0.77:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let listen = format!(
        r#"python3 -c 'import socket; socket.create_server(("127.0.0.77", {}))'"#,
        free.port()
    );
    let hosts = [(0, listen.as_str()), (1, "true")].map(|(node, script)| {
        let options = format!("--nodes 2 --node-rank {node} --addr {free} -n 1");
        command(&scratch, &options, script)
    });
    for ended in together(hosts) {
        ended.expect(0, &[]);
    }
}

#[test]
fn only_the_jobs_rank_0_reads_standard_input() {
    let scratch = Scratch::new();
    fs::write(scratch.join("input"), "hello").unwrap();
    let [first, second] = together([0, 1].map(|node| {
        let mut host = host(&scratch, [node, 2, 2], "echo $NCCL_RS_RANK:$(cat)");
        host.stdin(File::open(scratch.join("input")).unwrap());
        host
    }));
    assert_eq!(first.sorted_lines(), ["0:hello", "1:"]);
    assert_eq!(second.sorted_lines(), ["2:", "3:"]);
}

#[test]
fn a_failure_names_the_jobs_rank() {
    let scratch = Scratch::new();
    let hosts = [0, 1].map(|node| host(&scratch, [node, 2, 2], "[ $NCCL_RS_RANK != 3 ] || exit 7"));
    let [first, second] = together(hosts);
    first.expect(0, &[]);
    second.expect(7, &["rank 3 exited with status 7"]);
}

#[test]
fn ranks_that_share_a_gpu_are_distinct_hosts_and_keep_the_network() {
    let scratch = Scratch::new().with_driver(13000, 1);
    let release = Release::for_host("2.28.7".parse().unwrap()).unwrap();
    let library = Cache::user().unwrap().nccl(release).unwrap();
    let script = "echo $NCCL_HOSTID/$NCCL_IB_DISABLE$NCCL_NET$NCCL_NET_PLUGIN";
    let ended = together([0, 1].map(|node| {
        let mut host = host(&scratch, [node, 2, 2], script);
        host.env("NCCL_RS_LIBRARY", &library);
        host
    }))
    .map(|ended| ended.expect(0, &["2 ranks on one shared GPU"]));
    let lines: HashSet<&str> = ended.iter().flat_map(Ended::sorted_lines).collect();
    assert_eq!(lines.len(), 4, "{lines:?}");
    assert!(lines.iter().all(|line| line.ends_with('/')), "{lines:?}");
}

#[test]
fn hosts_that_disagree_all_say_how_and_start_no_rank() {
    fn refused<const N: usize>(hosts: [[usize; 3]; N], said: &[&str]) {
        let scratch = Scratch::new();
        for ended in together(hosts.map(|shape| host(&scratch, shape, "echo started"))) {
            assert_eq!(ended.expect(1, said).stdout, "");
        }
    }
    refused(
        [[0, 2, 2], [1, 2, 3]],
        &["-n must be the same", "has -n 2 and node 1", "has -n 3"],
    );
    // Six ranks either way.
    refused(
        [[0, 2, 3], [1, 3, 2]],
        &["nodes, but others expect", "the same --nodes"],
    );
    refused(
        [[0, 3, 1], [1, 3, 1], [1, 3, 1]],
        &["two processes claim to be node 1"],
    );
}

#[test]
fn a_second_node_0_is_refused_and_the_first_goes_on() {
    let scratch = Scratch::new();
    let first = waiting(&scratch, host(&scratch, [0, 2, 1], "true"));
    run(&mut host(&scratch, [0, 2, 1], "true")).expect(1, &["on this host has --node-rank 0"]);
    run(&mut host(&scratch, [1, 2, 1], "true")).expect(0, &[]);
    finish(first).expect(0, &[]);
}

#[test]
fn a_host_with_another_secret_is_missed_at_the_time_limit() {
    let scratch = Scratch::new();
    let mut hosts = [0, 1].map(|node| host(&scratch, [node, 2, 1], "true"));
    hosts[1].env("NCCL_RS_SECRET", scratch.join("other"));
    for host in &mut hosts {
        host.env("NCCL_RS_TIMEOUT", "3s");
    }
    let [first, second] = together(hosts);
    first.expect(1, &["node 1 did not join within 3s", "NCCL_RS_SECRET"]);
    second.expect(1, &["node 0 did not join within 3s", "NCCL_RS_SECRET"]);
}

#[test]
fn a_signal_ends_the_wait() {
    let scratch = Scratch::new();
    let child = waiting(&scratch, host(&scratch, [0, 2, 1], "true"));
    kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
    finish(child).expect(143, &[]);
}

#[test]
fn one_node_is_a_job_on_one_host() {
    let scratch = Scratch::new();
    let mut host = host(&scratch, [0, 1, 2], "echo $NCCL_RS_SIZE$NCCL_RS_ADDR");
    let ended = run(host.env_remove("NCCL_RS_SECRET")).expect(0, &[]);
    assert_eq!((&*ended.stdout, &*ended.stderr), ("2\n2\n", ""));
}

#[test]
fn bad_values_are_refused_with_the_cause() {
    let scratch = Scratch::new();
    for (options, code, said) in [
        ("--nodes 0", 2, "from 1 to 1048576"),
        ("--nnodes 1:4", 2, "expected one number"),
        ("--nodes 2 --node-rank -1", 2, "a number from 0"),
        ("--node-rank 1", 2, "--nodes"),
        ("--addr 127.0.0.1", 2, "--nodes"),
        ("--nodes 2 --node-rank 2", 1, "must be below --nodes"),
        ("--nodes 1 --node-rank 1", 1, "must be below --nodes"),
        ("--nodes 1048576 --node-rank 0", 1, "at most 1048576 ranks"),
        ("--nodes 2 --addr 127.0.0.1", 1, "needs --node-rank"),
        ("--nodes 2 --node-rank 0", 1, "needs --addr"),
        (
            "--nodes 2 --node-rank 0 --addr 127.0.0.1:70000",
            1,
            "not HOST, HOST:PORT",
        ),
    ] {
        run(&mut command(&scratch, &format!("{options} -n 2"), "true")).expect(code, &[said]);
    }
    for (name, value, said) in [
        ("NCCL_RS_SECRET", " ", "openssl rand -hex 16"),
        ("NCCL_RS_TIMEOUT", "soon", "must be a number of seconds"),
        ("NCCL_RS_PORT_RANGE", "any", "NCCL_RS_PORT_RANGE"),
    ] {
        run(host(&scratch, [0, 2, 1], "true").env(name, value)).expect(1, &[said]);
    }
}
