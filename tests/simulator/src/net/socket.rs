//! One Unix socket and one thread a process; connections are made at first use.
//!
//! A connection carries data one way. Its end tells the writer that the reader's process died.

use super::{Address, Lane, append, deliver, rows};
use crate::wait::{self, Watched, until};
use mio::net::{UnixListener, UnixStream};
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::{Arc, LazyLock};

const HEADER_WORDS: usize = 5;
/// Set in every process's name, which is also the token of the connection to it.
const PROCESS_BIT: u64 = 1 << 62;
const LISTENER: Token = Token(0);
const WAKER: Token = Token(1);

/// Processes that have ended. All that they sent has been delivered.
pub static DEAD: Watched<BTreeSet<u64>> = Watched::new(BTreeSet::new());
static ENDPOINT: LazyLock<Endpoint> =
    LazyLock::new(|| Endpoint::start().expect("cannot listen on a Unix socket"));

struct Endpoint {
    process: u64,
    registry: Registry,
    waker: Waker,
    links: Mutex<BTreeMap<u64, Arc<Watched<Link>>>>,
    unreachable: Mutex<Vec<u64>>,
}

#[derive(Default)]
struct Link {
    /// `None` once the peer is gone.
    socket: Option<UnixStream>,
    backlog: VecDeque<Vec<u8>>,
    written_of_first: usize,
    flushed: usize,
}

/// Tells when a message has left this process, and so would survive its exit.
#[derive(Default)]
pub struct Receipt(Option<(Arc<Watched<Link>>, usize)>);

impl Receipt {
    pub async fn flushed(self) {
        if let Some((link, position)) = self.0 {
            until(|| {
                link.watch(|link| (link.socket.is_none() || link.flushed >= position).then_some(()))
            })
            .await;
        }
    }
}

impl Link {
    /// Writes what fits. The socket's next event deals with a full buffer or a dead peer.
    fn flush(&mut self) {
        while let (Some(socket), Some(first)) = (&mut self.socket, self.backlog.front()) {
            match socket.write(&first[self.written_of_first..]) {
                Ok(written) => self.written_of_first += written,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) => return,
            }
            if self.written_of_first == first.len() {
                self.backlog.pop_front();
                self.written_of_first = 0;
                self.flushed += 1;
            }
        }
    }
}

fn socket_address(process: u64) -> SocketAddr {
    let name = format!("nccl-simulator-{process:x}");
    match crate::env::text("NCCL_SIM_SOCKET_DIR") {
        // Unlike an abstract name, a file is seen from other network namespaces.
        Some(folder) => SocketAddr::from_pathname(format!("{folder}/{name}")),
        None => SocketAddr::from_abstract_name(name),
    }
    .expect("the name is short")
}

pub fn this_process() -> u64 {
    ENDPOINT.process
}

pub fn notice_death_of(process: u64) {
    if process != this_process() {
        ENDPOINT.link(process);
    }
}

pub fn send(from: Address, to: Address, lane: Lane, message: Vec<u8>) -> Receipt {
    let header: [u64; HEADER_WORDS] = [
        message.len() as u64,
        from.process,
        from.mailbox,
        to.mailbox,
        lane.0,
    ];
    let link = ENDPOINT.link(to.process);
    let position = link.update(|link| {
        if link.socket.is_some() {
            link.backlog
                .push_back([append(Vec::new(), &header), message].concat());
            link.flush();
        }
        link.flushed + link.backlog.len()
    });
    Receipt(Some((link, position)))
}

impl Endpoint {
    fn start() -> io::Result<Self> {
        // NCCL raises the limit too.
        rlimit::increase_nofile_limit(u64::MAX)?;
        let process = RandomState::new().hash_one(std::process::id()) | PROCESS_BIT;
        let poll = Poll::new()?;
        let registry = poll.registry().try_clone()?;
        let mut listener = UnixListener::bind_addr(&socket_address(process))?;
        registry.register(&mut listener, LISTENER, Interest::READABLE)?;
        let waker = Waker::new(&registry, WAKER)?;
        let reader = Reader {
            listener,
            inbound: BTreeMap::new(),
            scratch: vec![0; 256 << 10],
        };
        wait::spawn("sim-network", move || reader.run(poll));
        Ok(Self {
            process,
            registry,
            waker,
            links: Mutex::default(),
            unreachable: Mutex::default(),
        })
    }

    fn link(&self, process: u64) -> Arc<Watched<Link>> {
        let connect = || {
            Arc::new(Watched::new(Link {
                socket: self.connect(process),
                ..Link::default()
            }))
        };
        self.links
            .lock()
            .entry(process)
            .or_insert_with(connect)
            .clone()
    }

    fn connect(&self, process: u64) -> Option<UnixStream> {
        match UnixStream::connect_addr(&socket_address(process)) {
            Ok(mut socket) => {
                let interest = Interest::READABLE | Interest::WRITABLE;
                self.registry
                    .register(&mut socket, Token(process as usize), interest)
                    .expect("cannot watch a socket");
                Some(socket)
            }
            Err(error) => {
                assert_eq!(
                    error.kind(),
                    ErrorKind::ConnectionRefused,
                    "cannot reach a peer: {error}"
                );
                self.unreachable.lock().push(process);
                self.waker.wake().expect("cannot wake the network thread");
                None
            }
        }
    }
}

struct Reader {
    listener: UnixListener,
    /// Each connection, and the start of a message that has not come whole.
    inbound: BTreeMap<Token, (UnixStream, Vec<u8>)>,
    scratch: Vec<u8>,
}

impl Reader {
    fn run(mut self, mut poll: Poll) {
        let mut events = Events::with_capacity(256);
        loop {
            if let Err(error) = poll.poll(&mut events, None) {
                assert_eq!(
                    error.kind(),
                    ErrorKind::Interrupted,
                    "cannot wait for sockets: {error}"
                );
                continue;
            }
            let mut ended = std::mem::take(&mut *ENDPOINT.unreachable.lock());
            for event in &events {
                match (event.token(), event.token().0 as u64) {
                    (LISTENER, _) => self.accept(),
                    (token, process) if process & PROCESS_BIT == 0 => self.read(token),
                    (_, process) if event.is_read_closed() || event.is_error() => {
                        ended.push(process)
                    }
                    (_, process) => ENDPOINT.link(process).update(Link::flush),
                }
            }
            if !ended.is_empty() {
                self.declare_dead(ended);
            }
        }
    }

    fn declare_dead(&mut self, processes: Vec<u64>) {
        // Their last messages come first, or a rank that finished and left would look lost.
        self.accept();
        for token in self.inbound.keys().copied().collect::<Vec<_>>() {
            self.read(token);
        }
        for &process in &processes {
            ENDPOINT
                .link(process)
                .update(|link| *link = Link::default());
        }
        DEAD.update(|dead| dead.extend(processes));
    }

    fn accept(&mut self) {
        loop {
            match self.listener.accept() {
                Ok((mut socket, _)) => {
                    let token = Token(crate::handles::fresh());
                    ENDPOINT
                        .registry
                        .register(&mut socket, token, Interest::READABLE)
                        .expect("cannot watch a socket");
                    self.inbound.insert(token, (socket, Vec::new()));
                }
                Err(error) => {
                    return assert_eq!(
                        error.kind(),
                        ErrorKind::WouldBlock,
                        "cannot accept a peer: {error}"
                    );
                }
            }
        }
    }

    fn read(&mut self, token: Token) {
        while let Some((socket, pending)) = self.inbound.get_mut(&token) {
            match socket.read(&mut self.scratch) {
                Ok(len @ 1..) => {
                    pending.extend_from_slice(&self.scratch[..len]);
                    deliver_whole_messages(pending);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => _ = self.inbound.remove(&token),
            }
        }
    }
}

fn deliver_whole_messages(pending: &mut Vec<u8>) {
    let mut rest = &pending[..];
    while let Some((header, body)) = rest.split_at_checked(8 * HEADER_WORDS) {
        let [len, process, mailbox, to, lane] = rows(header)[0];
        let Some((message, after)) = body.split_at_checked(len as usize) else {
            break;
        };
        deliver(
            Address { process, mailbox },
            to,
            Lane(lane),
            message.to_vec(),
        );
        rest = after;
    }
    if rest.len() < pending.len() {
        *pending = rest.to_vec();
    }
}
