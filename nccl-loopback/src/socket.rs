//! Unix sockets that never block, raise no `SIGPIPE`, leave no file and admit only this user.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use crate::abi::{ADDRESS_BYTES, Status};
use crate::error::{Error, Result, warn};

// Linux's values on x86-64 and aarch64.
const AF_UNIX: u16 = 1;
const SOCK_STREAM: c_int = 1;
const SOCK_NONBLOCK: c_int = 0o4000;
const SOCK_CLOEXEC: c_int = 0o2000000;
const SOL_SOCKET: c_int = 1;
const SO_PEERCRED: c_int = 17;
const MSG_NOSIGNAL: c_int = 0x4000;

// The standard library has no non-blocking connect, no stable peer credentials, and before
// Rust 1.90 no write without `SIGPIPE`.
unsafe extern "C" {
    safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    safe fn geteuid() -> u32;
    fn connect(fd: c_int, address: *const c_void, bytes: u32) -> c_int;
    fn getsockopt(fd: c_int, level: c_int, name: c_int, out: *mut c_void, bytes: *mut u32)
    -> c_int;
    fn send(fd: c_int, data: *const c_void, bytes: usize, flags: c_int) -> isize;
    fn recv(fd: c_int, data: *mut c_void, bytes: usize, flags: c_int) -> isize;
}

const NAME_PREFIX: &str = "nccl-loopback-";
const NAME_BYTES: usize = NAME_PREFIX.len() + 32;
const _: () = assert!(NAME_BYTES <= ADDRESS_BYTES);

/// A listener's name in the abstract namespace.
pub type Address = [u8; NAME_BYTES];

pub struct Listener(UnixListener);

impl Listener {
    pub fn open() -> Result<(Self, Address)> {
        let mut random = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        let name = format!("{NAME_PREFIX}{:032x}", u128::from_ne_bytes(random));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true)?;
        let mut address = [0; NAME_BYTES];
        address.copy_from_slice(name.as_bytes());
        Ok((Self(listener), address))
    }

    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self(self.0.try_clone()?))
    }

    /// The next connection from a process of this user, if one is waiting.
    pub fn accept(&self) -> Result<Option<Socket>> {
        let Some((stream, _)) = unless_blocked(self.0.accept())? else {
            return Ok(None);
        };
        stream.set_nonblocking(true)?;
        let socket = Socket(stream);
        if !socket.peer_is_this_user()? {
            warn("refused a connection from another user");
            return Ok(None);
        }
        Ok(Some(socket))
    }
}

pub struct Socket(UnixStream);

impl Socket {
    /// Connects without waiting for the listener to accept. `None`: its backlog is full.
    pub fn connect(address: &Address) -> Result<Option<Self>> {
        if !address.starts_with(NAME_PREFIX.as_bytes()) {
            let message = "the peer uses another network: set NCCL_NET_PLUGIN on every rank";
            return Err(Error::new(Status::InvalidUsage, message));
        }
        let kind = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
        let fd = socket(AF_UNIX.into(), kind, 0);
        checked(fd as isize)?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let socket = Self(unsafe { UnixStream::from_raw_fd(fd) });
        let target = [&AF_UNIX.to_ne_bytes()[..], &[0], address].concat();
        // SAFETY: `target` is a `sockaddr_un` of the stated length.
        let result = unsafe { connect(fd, target.as_ptr().cast(), target.len() as u32) };
        if unless_blocked(checked(result as isize))?.is_none() {
            return Ok(None);
        }
        if !socket.peer_is_this_user()? {
            let message = "the peer runs as another user";
            return Err(Error::new(Status::InvalidUsage, message));
        }
        Ok(Some(socket))
    }

    /// Sends what fits, and says how much that was.
    ///
    /// # Safety
    /// `data` is readable for `bytes`.
    pub unsafe fn send(&self, data: *const u8, bytes: usize) -> Result<usize> {
        // SAFETY: the caller's promise.
        let sent = unsafe { send(self.0.as_raw_fd(), data.cast(), bytes, MSG_NOSIGNAL) };
        Ok(unless_blocked(checked(sent))?.unwrap_or(0))
    }

    /// Receives what has arrived, and says how much that was. Fails once the peer has closed and
    /// all that it sent has been read.
    ///
    /// # Safety
    /// `data` is writable for `bytes`.
    pub unsafe fn receive(&self, data: *mut u8, bytes: usize) -> Result<usize> {
        if bytes == 0 {
            return Ok(0);
        }
        // SAFETY: the caller's promise.
        let received = unsafe { recv(self.0.as_raw_fd(), data.cast(), bytes, 0) };
        match unless_blocked(checked(received))? {
            Some(0) => Err(Error::peer_gone()),
            received => Ok(received.unwrap_or(0)),
        }
    }

    /// Fails if the receiving end has closed.
    pub fn check_open(&self) -> Result {
        // SAFETY: no byte is read.
        unsafe { self.send([0].as_ptr(), 0) }.map(drop)
    }

    /// Makes the peer's next call fail.
    pub fn hang_up(&self) {
        // It can only fail if the peer has hung up first.
        let _ = self.0.shutdown(Shutdown::Both);
    }

    fn peer_is_this_user(&self) -> io::Result<bool> {
        let mut credentials = [0u32; 3];
        let mut bytes = size_of_val(&credentials) as u32;
        let (fd, out) = (self.0.as_raw_fd(), credentials.as_mut_ptr().cast());
        // SAFETY: `credentials` has the layout of `struct ucred`, and `bytes` is its size.
        checked(unsafe { getsockopt(fd, SOL_SOCKET, SO_PEERCRED, out, &mut bytes) } as isize)?;
        let [_process, user, _group] = credentials;
        Ok(user == geteuid())
    }
}

fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result.as_ref().map_err(io::Error::kind) {
        Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        _ => result.map(Some),
    }
}
