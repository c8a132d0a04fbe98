//! The plugin's C tables, called as NCCL calls them. Tests keep their buffers alive for them.

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nccl_loopback::abi::{self, ADDRESS_BYTES, Handle, Listen, Status};
use nccl_loopback::{GIN_PLUGIN as GIN, NET_PLUGIN as NET};

use crate::gpu::{Buffer, DRIVER, ask};

pub type Address = [u8; ADDRESS_BYTES];
pub type Outcome<T> = Result<T, Status>;

/// Makes a call that writes one handle.
fn handle_from(call: impl FnOnce(*mut Handle) -> Status) -> Outcome<Handle> {
    let mut handle = null_mut();
    match call(&mut handle) {
        Status::Success => Ok(handle),
        status => Err(status),
    }
}

#[track_caller]
pub fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "no progress");
    }
}

fn listen(entry: Listen, instance: Handle) -> (Handle, Address) {
    let mut address = [0; ADDRESS_BYTES];
    // SAFETY: both results have a place.
    let listener =
        handle_from(|out| unsafe { entry(instance, 0, address.as_mut_ptr().cast(), out) });
    (listener.unwrap(), address)
}

/// An instance of the network, finalized when dropped.
pub struct Network(Handle);

impl Network {
    pub fn new() -> Self {
        // SAFETY: the result has a place.
        Self(
            handle_from(|out| unsafe { (NET.init)(out, 0, null_mut(), None, null_mut()) }).unwrap(),
        )
    }

    pub fn listen(&self) -> (Handle, Address) {
        listen(NET.listen, self.0)
    }

    pub fn connect(&self, address: &Address) -> Outcome<Handle> {
        let address = address.as_ptr().cast();
        // SAFETY: the address is whole, and the result has a place.
        handle_from(|out| unsafe { (NET.connect)(self.0, 0, address, out, null_mut()) })
    }

    /// A sender and its receiver.
    pub fn pair(&self) -> (Handle, Handle) {
        let (listener, address) = self.listen();
        let ends = (self.connect(&address).unwrap(), accept(listener).unwrap());
        assert_eq!((NET.close_listen)(listener), Status::Success);
        ends
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        assert_eq!((NET.finalize)(self.0), Status::Success);
    }
}

pub fn accept(listener: Handle) -> Option<Handle> {
    // SAFETY: the result has a place.
    let receiver = handle_from(|out| unsafe { (NET.accept)(listener, out, null_mut()) });
    Some(receiver.unwrap()).filter(|receiver| !receiver.is_null())
}

pub fn send(sender: Handle, data: &Buffer) -> Outcome<Handle> {
    let none = null_mut();
    // SAFETY: see the top of the file.
    handle_from(|out| unsafe { (NET.send)(sender, data.host(), data.bytes, 0, none, none, out) })
}

pub fn receive(receiver: Handle, data: &Buffer) -> Outcome<Handle> {
    // SAFETY: see the top of the file.
    handle_from(|out| unsafe {
        (NET.receive)(
            receiver,
            1,
            &data.host(),
            &data.bytes,
            &0,
            null(),
            null(),
            out,
        )
    })
}

/// The message's size or the failure, once there is one.
pub fn test(request: Handle) -> Option<Outcome<usize>> {
    let (mut done, mut bytes) = (0, 0);
    // SAFETY: both results have a place.
    match unsafe { (NET.test)(request, &mut done, &mut bytes) } {
        Status::Success => (done != 0).then_some(Ok(bytes as usize)),
        status => Some(Err(status)),
    }
}

/// One rank's GIN context, with its signals registered.
pub struct Rank {
    pub instance: Handle,
    pub context: Handle,
    pub signals: Buffer,
    signals_region: Handle,
}

/// A region and an offset.
pub type Place = (Handle, u64);
pub const NOWHERE: Place = (null_mut(), 0);

pub fn mesh(ranks: usize) -> Vec<Rank> {
    LazyLock::force(&DRIVER);
    // SAFETY: the result has a place.
    let init = |_| handle_from(|out| unsafe { (GIN.init)(out, 0, None) }).unwrap();
    let instances: Vec<_> = (0..ranks).map(init).collect();
    let listeners: Vec<_> = instances.iter().map(|&it| listen(GIN.listen, it)).collect();
    let addresses: Vec<_> = listeners.iter().map(|it| it.1.as_ptr().cast()).collect();
    let connect = |rank: usize| {
        let (listener, all) = (listeners[rank].0, addresses.as_ptr());
        // SAFETY: there is an address for each rank, and the result has a place.
        let context = handle_from(|out| unsafe {
            (GIN.connect)(
                null_mut(),
                all,
                ranks as c_int,
                rank as c_int,
                listener,
                out,
            )
        });
        assert_eq!((GIN.close_listen)(listener), Status::Success);
        let mut rank = Rank {
            instance: instances[rank],
            context: context.unwrap(),
            signals: Buffer::zeroed(64),
            signals_region: null_mut(),
        };
        rank.signals_region = rank.register(&rank.signals, abi::DEVICE_MEMORY);
        rank
    };
    (0..ranks).map(connect).collect()
}

impl Rank {
    pub fn register(&self, buffer: &Buffer, kind: c_int) -> Handle {
        let start = if kind == abi::HOST_MEMORY {
            buffer.host()
        } else {
            buffer.device()
        };
        // SAFETY: see the top of the file.
        let region = handle_from(|out| unsafe {
            (GIN.register)(
                self.context,
                start,
                buffer.bytes,
                kind,
                0,
                &mut null_mut(),
                out,
            )
        });
        region.unwrap()
    }

    pub fn window(&self, buffer: &Buffer) -> Handle {
        self.register(buffer, abi::DEVICE_MEMORY)
    }

    pub fn deregister(&self, region: Handle) {
        assert_eq!((GIN.deregister)(self.context, region), Status::Success);
    }

    pub fn put(&self, peer: usize, to: Place, from: Place, bytes: usize) -> Outcome<Handle> {
        // SAFETY: the result has a place.
        handle_from(|out| unsafe {
            (GIN.put)(
                self.context,
                from.1,
                from.0,
                bytes,
                to.1,
                to.0,
                peer as u32,
                out,
            )
        })
    }

    /// `signal` is an index, and what to add if not the one of an increment.
    pub fn put_signal(
        &self,
        peer: usize,
        (to, from, bytes): (Place, Place, usize),
        (index, addend): (u64, Option<u64>),
    ) -> Outcome<Handle> {
        let (value, op) = addend.map_or((99, abi::SIGNAL_INCREMENT), |it| (it, abi::SIGNAL_ADD));
        let (it, peer, signals) = (self.context, peer as u32, self.signals_region);
        let put = GIN.put_signal;
        // SAFETY: the result has a place.
        handle_from(|out| unsafe {
            put(
                it,
                from.1,
                from.0,
                bytes,
                to.1,
                to.0,
                peer,
                index * 8,
                signals,
                value,
                op,
                out,
            )
        })
    }

    pub fn signal(&self, peer: usize, index: u64, addend: Option<u64>) -> Outcome<Handle> {
        self.put_signal(peer, (NOWHERE, NOWHERE, 0), (index, addend))
    }

    pub fn test(&self, request: Handle) -> Option<Status> {
        let mut done = 0;
        // SAFETY: the result has a place.
        let status = unsafe { (GIN.test)(self.context, request, &mut done) };
        (done != 0).then_some(status)
    }

    pub fn progress(&self) -> Status {
        ask("fake_step");
        (GIN.progress)(self.context)
    }

    /// Drives this rank alone until a put is done.
    pub fn flush(&self, request: Outcome<Handle>) -> Status {
        until(|| {
            self.progress();
            self.test(request.unwrap())
        })
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        assert_eq!((GIN.finalize)(self.instance), Status::Success);
    }
}

/// Drives the ranks until `done`.
#[track_caller]
pub fn run(ranks: &[Rank], mut done: impl FnMut() -> bool) {
    until(|| {
        for rank in ranks {
            assert_eq!(rank.progress(), Status::Success);
        }
        done().then_some(())
    });
}
