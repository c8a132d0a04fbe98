//! Two hosts, made of network namespaces that reach nothing else, and a cable that is pulled.

use std::{env, process::Command, time::Instant};

use nccl_host::{Channel, Options};

use crate::{
    job::{Job, as_rank, pause, rank_command, say},
    processes::go_on,
    support::failure,
};

const ROLE: &str = "HOST_TEST_ROLE";

fn shell(script: &str) {
    assert!(
        Command::new("sh")
            .args(["-ec", script])
            .status()
            .unwrap()
            .success(),
        "{script}"
    );
}

/// Runs on the first host, which has ranks 0 to 2. The second has ranks 3 and 4.
fn pull_the_cable() {
    let mut holder = rank_command(&["unshare", "--net"]);
    holder.env(ROLE, "second host");
    let second = Job::spawn([holder]);
    second.expect([0], "up");
    let pid = second.pid(0).to_string();
    shell(&format!(
        "ip link add name cable type veth peer name cable netns {pid}
         set_up='ip link set lo up; ip addr add 198.51.100.$0/24 dev cable; ip link set cable up'
         sh -ec \"$set_up\" 1
         nsenter -n -t {pid} sh -ec \"$set_up\" 2
         until ip link show cable | grep -q 'state UP'; do sleep 0.1; done
         until nsenter -n -t {pid} ip link show cable | grep -q 'state UP'; do sleep 0.1; done"
    ));
    let job = Job::spawn((0..5).map(|rank| {
        let enter = ["nsenter", "-n", "-t", &pid];
        let mut command = rank_command(if rank < 3 { &[] } else { &enter });
        command.env(ROLE, "rank").env_remove("NCCL_SOCKET_IFNAME");
        command
            .env("NCCL_RS_RANK", rank.to_string())
            .env("NCCL_RS_SIZE", "5");
        command
            .env("NCCL_RS_SECRET", "cable")
            .env("NCCL_RS_ADDR", "198.51.100.1");
        command
    }));
    job.expect(0..5, "joined");
    shell(&format!("nsenter -n -t {pid} ip link set cable down"));
    let start = Instant::now();
    job.expect(0..5, "fell silent");
    eprintln!("the silence was noticed after {:.1?}", start.elapsed());
    job.expect(0..3, "[0, 1, 2]");
    job.expect(3..5, "without a majority");
}

#[test]
#[ignore = "takes 15 s, and needs iproute2 and the right to make user namespaces"]
fn a_silent_host_is_noticed_and_only_the_majority_goes_on() {
    as_rank(|placement| match env::var(ROLE).unwrap().as_str() {
        "first host" => pull_the_cable(),
        "second host" => {
            say("up");
            pause();
        }
        _ => {
            let channel = Channel::from_placement(&placement, &Options::default()).unwrap();
            say("joined");
            say(failure(&channel));
            go_on(channel);
        }
    });
    let mut first = rank_command(&["unshare", "--map-root-user", "--net"]);
    first.env(ROLE, "first host");
    Job::spawn([first]).finish([0]);
}
