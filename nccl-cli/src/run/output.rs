//! Copies a rank's output to ours with the rank at the start of each line.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::thread::{self, JoinHandle};

/// A longer line is broken, so that memory stays bounded.
const MAX_LINE: u64 = 1 << 20;

/// Copies until either end closes. If ours does, the rank finds its pipe broken, as it would untagged.
pub fn tag(
    rank: usize,
    from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().spawn(move || {
        let mut from = BufReader::new(from);
        let mut line = format!("[{rank}] ").into_bytes();
        let tag_length = line.len();
        while let Ok(1..) = from.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            if to.write_all(&line).is_err() {
                break;
            }
            line.truncate(tag_length);
        }
    })
}
