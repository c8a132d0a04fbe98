//! Poll timeouts below a millisecond, which is epoll's own resolution.

use std::{io, time::Duration};

use mio::{Registry, Token};

pub(crate) struct FineTimer {
    #[cfg(target_os = "linux")]
    timer: std::os::fd::OwnedFd,
}

#[cfg(target_os = "linux")]
impl FineTimer {
    pub fn new(registry: &Registry, token: Token) -> io::Result<Self> {
        use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
        use std::os::fd::AsRawFd;

        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let source = &mut mio::unix::SourceFd(&timer.as_raw_fd());
        registry.register(source, token, mio::Interest::READABLE)?;
        Ok(Self { timer })
    }

    /// Makes the next poll end after `delay`, if its own timeout would be too coarse.
    pub fn arm(&self, delay: Duration) {
        use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};

        if delay < Duration::from_millis(1) {
            let after = |nanos: u32| Timespec {
                tv_sec: 0,
                tv_nsec: nanos.into(),
            };
            let once = Itimerspec {
                it_interval: after(0),
                it_value: after(delay.subsec_nanos()),
            };
            // On failure the poll's own timeout still ends it.
            let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
    }
}

#[cfg(not(target_os = "linux"))]
impl FineTimer {
    pub fn new(_: &Registry, _: Token) -> io::Result<Self> {
        Ok(Self {})
    }

    pub fn arm(&self, _: Duration) {}
}
