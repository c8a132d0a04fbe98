//! One non-blocking connection: its handshake, its frames and how it ended.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr},
    time::Duration,
};

use mio::{Interest, Registry, Token, net::TcpStream};
use serde::de::DeserializeOwned;
use socket2::{SockRef, TcpKeepalive};

use super::{Identity, handshake::Handshake};
use crate::wire::{self, Frame};

/// The kernel probes a connection that has been quiet for twice this, and then repeats this often.
/// The peer's kernel answers even for a stopped process, so only a lost host or network does not.
const KEEPALIVE: Duration = Duration::from_secs(2);
/// A probe or data that is unacknowledged this long ends the connection. Data sent late in a
/// silence starts the count again, so it takes at most twice this to notice one.
#[cfg(target_os = "linux")]
const SILENCE: Duration = Duration::from_secs(14);

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum End {
    /// Nothing listens at the address.
    Refused,
    /// The other end does not know the secret.
    Stranger,
    /// The other host does not answer.
    Unreachable,
    Closed,
}

impl From<&io::Error> for End {
    fn from(error: &io::Error) -> Self {
        use ErrorKind::*;
        match error.kind() {
            ConnectionRefused => Self::Refused,
            TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => Self::Unreachable,
            _ => Self::Closed,
        }
    }
}

pub(crate) struct Link {
    stream: TcpStream,
    handshake: Handshake,
    input: Vec<u8>,
    output: VecDeque<Frame>,
    /// Bytes of the first frame of `output` that are sent.
    written: usize,
    /// A socket gives its error only once, and what was received before it must still be read.
    write_error: Option<End>,
}

impl Link {
    pub fn dial(
        address: SocketAddr,
        acceptor: usize,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        // TCP connects a socket to itself when it is given the very port that it dials.
        if stream.local_addr()? == address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        Self::new(
            stream,
            Handshake::AwaitChallenge { acceptor },
            registry,
            token,
        )
    }

    pub fn accept(stream: TcpStream, registry: &Registry, token: Token) -> io::Result<Self> {
        let (handshake, challenge) = Handshake::accept();
        let mut link = Self::new(stream, handshake, registry, token)?;
        link.send(challenge.into());
        Ok(link)
    }

    fn new(
        mut stream: TcpStream,
        handshake: Handshake,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let socket = SockRef::from(&stream);
        let keepalive = TcpKeepalive::new()
            .with_time(2 * KEEPALIVE)
            .with_interval(KEEPALIVE);
        socket.set_tcp_keepalive(&keepalive)?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(SILENCE))?;
        registry.register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        let (input, output) = Default::default();
        Ok(Self {
            stream,
            handshake,
            input,
            output,
            written: 0,
            write_error: None,
        })
    }

    /// The other end's rank, once it has proved itself.
    pub fn peer(&self) -> Option<usize> {
        match self.handshake {
            Handshake::Done { peer } => Some(peer),
            _ => None,
        }
    }

    /// Whether the other end may already count this connection as open.
    pub fn has_proved_itself(&self) -> bool {
        matches!(
            self.handshake,
            Handshake::AwaitWelcome { .. } | Handshake::Done { .. }
        )
    }

    pub fn send(&mut self, frame: Frame) {
        self.output.push_back(frame);
        if self.output.len() == 1 {
            self.flush();
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    pub fn stop_writing(&self) {
        // It fails only on a connection that has ended, which reading reports.
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    fn flush(&mut self) {
        while let Some(frame) = self.output.front() {
            match self.stream.write(&frame[self.written..]) {
                Ok(count) if self.written + count < frame.len() => self.written += count,
                Ok(_) => {
                    self.written = 0;
                    self.output.pop_front();
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    self.write_error.get_or_insert(End::from(&error));
                    self.written = 0;
                    self.output.clear();
                }
            }
        }
    }

    /// Writes and reads all that the socket allows. `messages` is valid even if the link ended.
    pub fn pump<T: DeserializeOwned>(
        &mut self,
        me: &Identity,
        messages: &mut Vec<T>,
    ) -> Result<(), End> {
        self.flush();
        let mut chunk = [0; 8192];
        loop {
            match self.stream.read(&mut chunk) {
                Ok(0) => return Err(self.write_error.unwrap_or(End::Closed)),
                Ok(count) => {
                    self.input.extend_from_slice(&chunk[..count]);
                    self.consume(me, messages)?;
                }
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::NotConnected => return Ok(()),
                    ErrorKind::Interrupted => {}
                    _ => return Err(End::from(&error)),
                },
            }
        }
    }

    fn consume<T: DeserializeOwned>(
        &mut self,
        me: &Identity,
        messages: &mut Vec<T>,
    ) -> Result<(), End> {
        while let Some(needed) = self.handshake.needs() {
            if self.input.len() < needed {
                return Ok(());
            }
            let reply = self
                .handshake
                .step(me, self.input.drain(..needed).as_slice());
            if !reply.is_empty() {
                self.send(reply.into());
            }
        }
        let peer = self.peer().ok_or(End::Stranger)?;
        wire::decode(&mut self.input, messages).map_err(|error| {
            tracing::warn!(peer, %error, "closing a connection");
            End::Closed
        })
    }
}
