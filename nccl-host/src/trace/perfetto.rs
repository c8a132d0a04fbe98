//! Flight records as a timeline: a process for each rank, a track for each comm.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
};

use serde_json::json;

use super::Record;

pub(super) fn write(records: &[Record], out: impl Write) -> io::Result<()> {
    let times = records.iter().flat_map(|record| {
        record
            .calls()
            .map(|call| call.micros)
            .chain([record.header.micros])
    });
    let origin = times.min().unwrap_or(0);
    let mut events = Vec::new();
    let mut tracks = 0;
    for record in records {
        let header = &record.header;
        // Perfetto keeps 0 for the kernel's idle task.
        let pid = header.job_rank.saturating_add(1);
        let name = format!("rank {} on {}", header.job_rank, header.host);
        events.push(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}));

        let mut comms = BTreeMap::<&str, Vec<_>>::new();
        record
            .calls()
            .rev()
            .for_each(|call| comms.entry(&call.comm).or_default().push(call));
        for (comm, calls) in comms {
            tracks += 1;
            let tid = (1 << 24) + tracks;
            events.push(json!({
                "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": comm},
            }));
            // Calls are timed in batches. A microsecond each keeps them in order and apart.
            let mut free = 0;
            for call in &calls {
                let ts = (call.micros - origin).max(free);
                free = ts.saturating_add(1);
                events.push(json!({
                    "ph": "X", "name": call.name, "pid": pid, "tid": tid, "ts": ts, "dur": 1,
                    "args": {"call": call.text, "confirmed": call.confirmed},
                }));
            }
            if let Some(call) = calls.iter().find(|call| !call.confirmed) {
                events.push(json!({
                    "ph": "X", "name": format!("waiting in {}", call.name), "pid": pid, "tid": tid,
                    "ts": free, "dur": (header.micros - origin).saturating_sub(free),
                    "args": {"call": call.text},
                }));
            }
        }
        if let Some((failure, _)) = record.failure() {
            events.push(json!({
                "ph": "i", "s": "p", "name": "failure", "pid": pid, "ts": header.micros - origin,
                "args": {"failure": failure.to_string()},
            }));
        }
    }
    let mut out = BufWriter::new(out);
    serde_json::to_writer(&mut out, &json!({ "traceEvents": events }))?;
    out.flush()
}
