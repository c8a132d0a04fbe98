//! Abstract Unix sockets, which processes of one host find by name and which leave no file behind.
//! At a [`Door`] the ranks of a one-host job get their unique id, and both ends check that the other
//! is the same user. A [`Sign`] says that a restarted rank waits.

pub(crate) use platform::{Door, Sign, knock};

#[cfg(target_os = "linux")]
mod platform {
    use std::{
        io::{self, ErrorKind, Read, Write},
        os::{
            fd::AsFd,
            linux::net::SocketAddrExt,
            unix::net::{SocketAddr, UnixDatagram, UnixListener},
        },
        time::Duration,
    };

    use mio::{Interest, Registry, Token};
    use rustix::{net::sockopt::socket_peercred, process::geteuid};
    use socket2::{Domain, SockAddr, Socket, Type};

    use crate::UniqueId;

    pub(crate) struct Door {
        listener: mio::net::UnixListener,
        id: UniqueId,
    }

    fn name(job: u64) -> String {
        format!("nccl-rs-{}-{job:016x}", geteuid().as_raw())
    }

    fn is_same_user(socket: impl AsFd) -> bool {
        socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
    }

    impl Door {
        pub fn open(job: u64, id: UniqueId) -> io::Result<Self> {
            let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name(job))?)?;
            listener.set_nonblocking(true)?;
            Ok(Self {
                listener: mio::net::UnixListener::from_std(listener),
                id,
            })
        }

        pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
            registry.register(&mut self.listener, token, Interest::READABLE)
        }

        pub fn answer(&self) {
            while let Ok((mut stream, _)) = self.listener.accept() {
                if is_same_user(&stream) {
                    // A rank that gets nothing knocks again.
                    let _ = stream.write_all(&self.id.to_bytes());
                }
            }
        }
    }

    /// A name that all processes of this host can see, for as long as its holder lives.
    pub(crate) struct Sign(#[expect(dead_code, reason = "it holds the name")] UnixDatagram);

    impl Sign {
        pub fn put_up(label: u64) -> io::Result<Self> {
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name(label))?).map(Self)
        }

        pub fn is_up(label: u64) -> bool {
            SocketAddr::from_abstract_name(name(label))
                .and_then(|address| UnixDatagram::unbound()?.connect_addr(&address))
                .is_ok()
        }
    }

    /// The job's id, or `None` if rank 0 does not answer within `limit`.
    pub(crate) fn knock(job: u64, limit: Duration) -> io::Result<Option<UniqueId>> {
        let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        let limit = Some(limit.clamp(Duration::from_millis(1), Duration::from_secs(60)));
        socket.set_write_timeout(limit)?;
        socket.set_read_timeout(limit)?;
        if socket
            .connect(&SockAddr::unix(format!("\0{}", name(job)))?)
            .is_err()
        {
            return Ok(None);
        }
        if !is_same_user(&socket) {
            let problem = "another user holds the job's socket";
            return Err(io::Error::new(ErrorKind::PermissionDenied, problem));
        }
        let mut bytes = [0; UniqueId::LEN];
        if socket.read_exact(&mut bytes).is_err() {
            return Ok(None);
        }
        UniqueId::from_bytes(&bytes)
            .map(Some)
            .map_err(io::Error::other)
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use std::{io, time::Duration};

    use crate::UniqueId;

    pub(crate) enum Door {}

    impl Door {
        pub fn open(_: u64, _: UniqueId) -> io::Result<Self> {
            Err(io::ErrorKind::Unsupported.into())
        }

        pub fn register(&mut self, _: &mio::Registry, _: mio::Token) -> io::Result<()> {
            match *self {}
        }

        pub fn answer(&self) {}
    }

    pub(crate) struct Sign;

    impl Sign {
        pub fn put_up(_: u64) -> io::Result<Self> {
            Ok(Self)
        }

        pub fn is_up(_: u64) -> bool {
            false
        }
    }

    pub(crate) fn knock(_: u64, _: Duration) -> io::Result<Option<UniqueId>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
