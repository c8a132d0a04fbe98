//! Restarted ranks, here as threads, that return to their job.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use nccl_host::{Cause, Channel, Error, Options, Placement};

use crate::support::{PATIENCE, SIZES, each, eventually, exercise, failure, limited};

type Member = Arc<Channel>;

struct Job {
    size: usize,
    secret: String,
    /// The ranks take themselves to be on several hosts.
    is_spread: bool,
    restarts: AtomicUsize,
}

impl Job {
    fn new(size: usize, is_spread: bool) -> Self {
        let secret = fastrand::u64(..).to_string();
        Self {
            size,
            secret,
            is_spread,
            restarts: AtomicUsize::new(0),
        }
    }

    fn placement(&self, rank: usize, restarts: usize) -> Placement {
        let address = if self.is_spread { "127.0.0.1" } else { "" };
        Placement::from_vars([
            ("NCCL_RS_RANK", rank.to_string()),
            ("NCCL_RS_SIZE", self.size.to_string()),
            ("NCCL_RS_SECRET", self.secret.clone()),
            ("NCCL_RS_RESTARTS", restarts.to_string()),
            ("NCCL_RS_ADDR", address.into()),
            ("NCCL_SOCKET_IFNAME", "lo".into()),
        ])
        .unwrap()
    }

    fn start(&self) -> Vec<Member> {
        let start = |rank| Channel::from_placement(&self.placement(rank, 0), &patient());
        each(0..self.size, |rank| Arc::new(start(rank).unwrap()))
    }

    fn restart(
        &self,
        rank: usize,
        options: Options,
        start: fn(Member) -> Result<Member, Error>,
    ) -> JoinHandle<Result<Member, Error>> {
        let placement = self.placement(rank, 1 + self.restarts.fetch_add(1, Relaxed));
        thread::spawn(move || Channel::rejoin(&placement, &options, start))
    }
}

fn patient() -> Options {
    limited(PATIENCE.as_millis() as u64)
}

fn recover(members: &[Member], options: &Options) -> Vec<Member> {
    each(members, |member| {
        Arc::new(member.recover(options).unwrap().0)
    })
}

fn lose(mut members: Vec<Member>, job_ranks: &[usize]) -> Vec<Member> {
    members.retain(|member| !job_ranks.contains(&member.job_rank(member.rank())));
    recover(&members, &patient())
}

fn admit_once(member: &Channel) -> Option<Member> {
    member.admit(&patient(), Ok::<_, Error>, |_| {}).unwrap()
}

/// Admits the `newcomer`, and gives all ranks' ends of the larger channel.
fn admit(members: Vec<Member>, newcomer: JoinHandle<Result<Member, Error>>) -> Vec<Member> {
    let mut larger = each(members, |member| eventually(|| admit_once(&member)));
    let newcomer = newcomer.join().unwrap().unwrap();
    let place = newcomer.rank();
    larger.insert(place, newcomer);
    for (rank, member) in larger.iter().enumerate() {
        assert_eq!((member.rank(), member.newcomers()), (rank, &[place][..]));
    }
    each(&larger, |member| exercise(member));
    larger
}

#[test]
fn ranks_return_to_their_places_one_by_one_and_again() {
    for (size, is_spread) in SIZES
        .into_iter()
        .flat_map(|size| [(size, false), (size, true)])
    {
        let job = Job::new(size, is_spread);
        let mut members = lose(job.start(), &[0, 2]);
        assert!(
            each(&members, |member| admit_once(member).is_none())
                .iter()
                .all(|&none| none)
        );
        members = admit(members, job.restart(2, patient(), Ok));
        assert_eq!((members[1].job_rank(1), members[1].size()), (2, size - 1));
        members = admit(members, job.restart(0, patient(), Ok));
        members = admit(lose(members, &[0]), job.restart(0, patient(), Ok));

        assert_eq!(members.len(), size);
        members[2].fail(Cause::Library("no".into()));
        assert_eq!(failure(&members[0]).job_ranks(), [2]);
    }
}

#[test]
fn a_process_without_the_secret_is_not_admitted() {
    for is_spread in [false, true] {
        let members = lose(Job::new(2, is_spread).start(), &[1]);
        let stranger = Job::new(2, is_spread).restart(1, limited(1000), Ok);
        eventually(|| {
            assert!(admit_once(&members[0]).is_none());
            stranger.is_finished().then_some(())
        });
        let error = stranger.join().unwrap().unwrap_err();
        assert!(
            matches!(error, Error::NotAdmitted { rank: 1, .. }),
            "{error}"
        );
    }
}

#[test]
fn a_rank_whose_place_is_taken_waits_in_vain_and_says_that_it_waits() {
    let job = Job::new(2, false);
    let (members, twin) = (job.start(), job.restart(1, limited(2000), Ok));
    eventually(|| job.placement(1, 0).is_waiting_to_rejoin().then_some(()));
    assert!(admit_once(&members[0]).is_none());
    assert!(!job.placement(0, 0).is_waiting_to_rejoin());
    assert!(matches!(
        twin.join().unwrap(),
        Err(Error::NotAdmitted { .. })
    ));
    assert!(!job.placement(1, 0).is_waiting_to_rejoin());
}

#[test]
fn a_newcomer_that_fails_half_way_leaves_the_members_as_they_were() {
    let job = Job::new(3, false);
    let members = lose(job.start(), &[1]);
    let failing = job.restart(1, patient(), |_| Err(Error::Garbled("a test")));
    each(&members, |member| {
        let warning = eventually(|| {
            let mut warning = None;
            let warn = |cause: &dyn std::fmt::Display| warning = Some(cause.to_string());
            assert!(
                member
                    .admit(&patient(), Ok::<_, Error>, warn)
                    .unwrap()
                    .is_none()
            );
            warning
        });
        assert!(warning.contains("job rank 1"), "{warning}");
        exercise(member);
    });
    assert!(matches!(failing.join().unwrap(), Err(Error::Garbled(_))));
    admit(members, job.restart(1, patient(), Ok));
}

#[test]
fn a_newcomer_that_is_turned_down_says_why() {
    let job = Job::new(2, false);
    let members = lose(job.start(), &[1]);
    let newcomer = job.restart(1, limited(4000), Ok);
    eventually(|| {
        let refuse = |_| Err::<(), _>("there is no room");
        assert!(
            members[0]
                .admit(&patient(), refuse, |_| {})
                .unwrap()
                .is_none()
        );
        newcomer.is_finished().then_some(())
    });
    let error = newcomer.join().unwrap().unwrap_err().to_string();
    assert!(error.contains("the last attempt ended because"), "{error}");
}

#[test]
fn a_newcomer_waits_on_when_a_member_fails_half_way() {
    let job = Job::new(4, false);
    let mut members = lose(job.start(), &[0]);
    let newcomer = job.restart(0, patient(), Ok);
    each(&members, |member| {
        let start = |larger: Member| match member.rank() {
            0 => Err(member.fail(Cause::Panicked("a test".into()))),
            _ => Ok(larger),
        };
        eventually(|| member.admit(&patient(), start, |_| {}).err());
    });
    members.remove(0);
    let larger = admit(recover(&members, &patient()), newcomer);
    assert_eq!([0, 1, 2].map(|rank| larger[0].job_rank(rank)), [0, 2, 3]);
}

#[test]
fn ranks_that_were_left_behind_alive_still_count_after_an_admission() {
    let job = Job::new(5, false);
    let mut members = job.start();
    let _stalled = members.split_off(3);
    let members = lose(recover(&members, &limited(3000)), &[2]);
    let newcomer = admit(members, job.restart(2, patient(), Ok)).pop().unwrap();
    let error = newcomer.recover(&patient()).unwrap_err();
    assert!(
        matches!(error, Error::NoMajority { reachable: 1, .. }),
        "{error}"
    );
}

#[test]
fn members_that_part_during_the_vote_leave_one_group_to_go_on() {
    // In the larger job, most ranks have no connection over which to hear who went where.
    for (size, movers) in [(4, 1), (4, 2), (40, 19), (40, 20)] {
        let job = Job::new(size, false);
        let members = lose(job.start(), &[size - 1]);
        let newcomer = job.restart(size - 1, patient(), Ok);
        let moved = AtomicUsize::new(0);
        let sides = each(members, |member| {
            let start = |larger: Member| {
                if member.rank() >= movers {
                    // It confirms early, and its own confirmation then gets no answer, as after a death.
                    larger.all_gather("admit", &[])?;
                    member.fail(Cause::Revoked);
                    eventually(|| (moved.load(Relaxed) == movers).then_some(()));
                    larger.fail(Cause::Aborted);
                }
                Ok::<_, Error>(larger)
            };
            let outcome = eventually(|| member.admit(&patient(), start, |_| {}).transpose());
            moved.fetch_add(usize::from(outcome.is_ok()), Relaxed);
            outcome.unwrap_or(member)
        });
        let recovered = each(&sides, |side| side.recover(&patient()).ok());
        let going_on = recovered.iter().flatten().count();
        assert_eq!(going_on, movers.max(size - 1 - movers));
        assert!(!newcomer.is_finished());
    }
}
