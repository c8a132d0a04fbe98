//! Unique ids and the rendezvous.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
};

use nccl_host::{Channel, Error, Options, Placement, UniqueId};

use crate::{
    job::{Job, as_rank, rank_command, say},
    support::*,
};

/// `UniqueId::new` reads the environment, so its tests run in a process kept to loopback.
fn on_loopback(vars: &[(&str, &str)], test: impl FnOnce()) {
    as_rank(|_| test());
    let mut command = rank_command(&[]);
    command.envs(vars.iter().copied());
    Job::spawn([command]).finish([0]);
}

fn address_of(id: &UniqueId) -> SocketAddr {
    format!("{id:?}")
        .split([' ', ','])
        .find_map(|word| word.parse().ok())
        .unwrap()
}

fn join_all(id: &UniqueId, size: usize) -> Vec<Channel> {
    each(0..size, |rank| {
        Channel::join(id, rank, size, &Options::default()).unwrap()
    })
}

#[test]
fn an_id_travels_as_bytes_or_text_and_damage_is_refused() {
    on_loopback(&[], || {
        let id = UniqueId::new().unwrap();
        let (bytes, text) = (id.to_bytes(), id.to_string());
        assert_eq!(UniqueId::from_bytes(&bytes).unwrap(), id);
        assert_eq!(
            format!(" {}\n", text.to_uppercase())
                .parse::<UniqueId>()
                .unwrap(),
            id
        );
        assert_eq!(
            format!("{id:?}"),
            format!("UniqueId {{ address: {}, .. }}", address_of(&id))
        );
        #[cfg(feature = "serde")]
        assert_eq!(
            id,
            serde_json::from_value(serde_json::to_value(&id).unwrap()).unwrap()
        );

        for index in 0..UniqueId::LEN {
            let mut damaged = bytes;
            damaged[index] ^= 2;
            let error = UniqueId::from_bytes(&damaged).unwrap_err();
            assert_eq!(
                error.to_string().contains("version 3"),
                index == 7,
                "{error}"
            );
            assert!(UniqueId::from_bytes(&bytes[..index]).is_err());
        }
        assert!(matches!("00é".parse::<UniqueId>(), Err(Error::BadId(_))));
    });
}

#[test]
fn an_id_serves_one_job() {
    on_loopback(&[], || {
        for size in [1, 2, 20] {
            let id = UniqueId::new().unwrap();
            each(join_all(&id, size), |channel| exercise(&channel));
            let again = Channel::join(&id, 0, size, &Options::default());
            assert!(again.unwrap_err().to_string().contains("used up"));
        }
    });
}

#[test]
fn ipv6_and_the_port_range_are_honoured() {
    let vars = [
        ("NCCL_SOCKET_FAMILY", "AF_INET6"),
        ("NCCL_RS_PORT_RANGE", "19100-19199"),
    ];
    on_loopback(&vars, || {
        let id = UniqueId::new().unwrap();
        let address = address_of(&id);
        assert!(
            address.is_ipv6() && (19100..=19199).contains(&address.port()),
            "{address}"
        );
        each(join_all(&id, 3), |channel| exercise(&channel));
    });
}

#[test]
fn strays_do_not_disturb_a_meeting() {
    on_loopback(&[], || {
        let id = UniqueId::new().unwrap();
        let connect = || TcpStream::connect(address_of(&id)).unwrap();
        let _mute: Vec<_> = (0..300).map(|_| connect()).collect();
        let mut wrong = connect();
        wrong.write_all(&[0xff; 52]).unwrap();
        let mut reply = Vec::new();
        wrong.read_to_end(&mut reply).unwrap();
        assert_eq!(
            reply[24..],
            [0; 32],
            "a stranger gets a challenge and a refusal"
        );
        each(join_all(&id, 3), |channel| exercise(&channel));
    });
}

#[test]
fn ranks_that_never_join_are_named() {
    on_loopback(&[], || {
        let id = UniqueId::new().unwrap();
        let join = |rank| {
            Channel::join(&id, rank, 4, &limited(1000))
                .unwrap_err()
                .to_string()
        };
        assert_eq!(
            each([1, 3], join),
            ["ranks 0 and 2 did not join within 1s"; 2]
        );
        assert_eq!(join(2), "ranks 0 and 2 did not join within 1s");
    });
}

#[test]
fn ranks_that_cannot_form_a_job_are_told_why() {
    on_loopback(&[], || {
        for (claims, why) in [
            ([(0, 2), (1, 3)], "others expect"),
            ([(1, 2); 2], "two processes"),
        ] {
            let id = UniqueId::new().unwrap();
            let join = |(rank, size)| Channel::join(&id, rank, size, &Options::default());
            for error in each(claims, |claim| join(claim).unwrap_err()) {
                assert!(error.to_string().contains(why), "{error}");
            }
            for claim in [(2, 2), (0, 0), (0, usize::MAX)] {
                assert!(matches!(join(claim), Err(Error::BadRank(_))));
            }
        }
    });
}

fn placed(rank: usize, size: usize, secret: &str, more: &[(&str, &str)]) -> Placement {
    let (rank, size) = (rank.to_string(), size.to_string());
    let own = [
        ("NCCL_RS_RANK", &*rank),
        ("NCCL_RS_SIZE", &size),
        ("NCCL_RS_SECRET", secret),
    ];
    Placement::from_vars([&own, more, &[("NCCL_SOCKET_IFNAME", "lo")]].concat()).unwrap()
}

/// Two jobs at once, each of which meets twice.
fn two_jobs_never_mix(vars: &[(&str, &str)]) {
    let secrets = [(); 2].map(|()| fastrand::u128(..).to_string());
    each(
        secrets
            .iter()
            .flat_map(|secret| (0..3).map(move |rank| (secret, rank))),
        |(secret, rank)| {
            let placement = placed(rank, 3, secret, vars);
            let meet = || Channel::from_placement(&placement, &Options::default()).unwrap();
            for channel in [meet(), meet()] {
                assert_eq!(
                    channel.all_gather("job", secret.as_bytes()).unwrap(),
                    [secret.as_bytes(); 3]
                );
            }
        },
    );
}

#[test]
fn two_jobs_on_one_host_never_mix() {
    two_jobs_never_mix(&[]);
}

#[test]
fn two_jobs_at_one_address_never_mix_and_pass_over_a_taken_port() {
    // An address of this test's own, so that every port it tries is its own too.
    let ip = "127.77.0.1";
    let _mute = [19200, 19203].map(|port| TcpListener::bind((ip, port)).unwrap());
    two_jobs_never_mix(&[("NCCL_RS_ADDR", ip), ("NCCL_RS_PORT_RANGE", "19200-19215")]);
}

#[test]
fn the_wrong_secret_does_not_get_in() {
    let address = [("NCCL_RS_ADDR", "127.77.0.2:19300")];
    let errors = each([(0, "right"), (1, "wrong")], |(rank, secret)| {
        let placement = placed(rank, 2, secret, &address);
        Channel::from_placement(&placement, &limited(700))
            .unwrap_err()
            .to_string()
    });
    assert_eq!(
        errors,
        [
            "rank 1 did not join within 700ms",
            "rank 0 did not join within 700ms"
        ]
    );
}

#[test]
fn a_missing_rank_0_is_named() {
    let placement = placed(1, 2, &fastrand::u128(..).to_string(), &[]);
    let error = Channel::from_placement(&placement, &limited(200)).unwrap_err();
    assert!(matches!(error, Error::NeverJoined { ranks, .. } if ranks == [0]));
}

/// Needs Open MPI and MPICH under Debian's names, or others in `OPEN_MPIRUN` and `MPICH_MPIRUN`.
#[test]
fn both_mpiruns_start_two_jobs_at_once_and_win_over_an_outer_launcher() {
    as_rank(|placement| {
        let channel = Channel::from_placement(&placement, &Options::default()).unwrap();
        let job = std::env::var("JOB").unwrap();
        assert_eq!(
            channel.all_gather("job", job.as_bytes()).unwrap(),
            [job.as_bytes(); 3]
        );
        let mut devices = channel
            .all_gather("device", &[placement.device(8) as u8])
            .unwrap();
        devices.sort();
        assert_eq!(devices, [[0], [1], [2]]);
        say(format_args!("{:?}", placement.launcher));
    });
    for (variable, default, flags, launcher) in [
        (
            "OPEN_MPIRUN",
            "mpirun.openmpi",
            &["--oversubscribe", "--allow-run-as-root"][..],
            "OpenMpi",
        ),
        ("MPICH_MPIRUN", "mpirun.mpich", &[], "Mpich"),
    ] {
        let mpirun = std::env::var(variable).unwrap_or(default.into());
        let scratch = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let mut jobs = Job::spawn(scratch.iter().map(|folder| {
            let mut command = rank_command(&[&[&*mpirun, "-n", "3"], flags].concat());
            command
                .env("JOB", folder.path())
                .env("TMPDIR", folder.path());
            command.envs([("NCCL_RS_RANK", "0"), ("NCCL_RS_SIZE", "1")]);
            command
        }));
        jobs.expect([0, 0, 0, 1, 1, 1], launcher);
        jobs.finish(0..2);
    }
}
