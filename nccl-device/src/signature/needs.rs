//! What a kernel needs of its devcomm and its grid, judged by the functions that it can reach.

use std::collections::{HashMap, HashSet};

use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget};

use super::Cubin;
use super::entries::Entry;
use crate::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Needs {
    /// One of each such barrier for each block.
    pub lsa_barriers: bool,
    pub rail_barriers: bool,
    pub world_barriers: bool,
    /// It uses NCCL's own GIN calls, which do not check that GIN is on.
    pub gin: bool,
    /// It waits for other blocks, so all of its own must be resident at once.
    pub residency: bool,
    /// It uses `ncclBarrierSession`, which some releases provide for only with GIN.
    pub bare_world_barriers: bool,
    /// It uses a group that numbers its threads by `threadIdx.x` alone.
    pub flat_blocks: bool,
}

pub(super) fn of(cubin: &Cubin, functions: &HashMap<&str, Entry>, kernel: &str) -> Result<Needs> {
    let mut needs = Needs::default();
    let mut seen = HashSet::from([kernel]);
    let mut pending = vec![kernel];
    while let Some(symbol) = pending.pop() {
        if let Some(&function) = functions.get(symbol) {
            if !needs.note(function) {
                continue;
            }
            needs.note_inlined(function);
        }
        let Some(code) = cubin.section_by_name(&format!(".text.{symbol}")) else {
            continue;
        };
        for (_, relocation) in code.relocations() {
            if let RelocationTarget::Symbol(index) = relocation.target() {
                let callee = cubin.symbol_by_index(index)?.name()?;
                pending.extend(seen.insert(callee).then_some(callee));
            }
        }
    }
    Ok(needs)
}

impl Needs {
    fn note_inlined(&mut self, scope: Entry) {
        for child in scope.children() {
            let callee = child
                .target()
                .filter(|_| child.tag == gimli::DW_TAG_inlined_subroutine);
            if callee.is_none_or(|callee| self.note(callee)) {
                self.note_inlined(child);
            }
        }
    }

    /// Takes note of a call, and says whether what it calls in turn counts too.
    fn note(&mut self, function: Entry) -> bool {
        let symbol = &function.attributes.symbol;
        let ours = symbol.contains("7nccl_rs");
        self.flat_blocks |= symbol.contains("ncclCoopCta") || symbol.contains("ncclCoopWarpSpan");
        match function.base_name() {
            "nccl_rs_lsa_barrier_per_block" => self.lsa_barriers = true,
            "nccl_rs_rail_barrier_per_block" => self.rail_barriers = true,
            "nccl_rs_world_barrier_per_block" => self.world_barriers = true,
            "Gin" if ours => return false,
            "LsaBarrier" | "RailBarrier" | "WorldBarrier" | "wait_signal" | "wait_until"
            | "receive"
                if ours =>
            {
                self.residency = true;
            }
            "ncclGin_BackendMask" => self.gin = true,
            "waitSignal" | "waitSignalMeetShadow" | "waitSignalFollowShadow" | "recvUnrolled" => {
                self.residency = true
            }
            // Which of NCCL's own barriers a block takes cannot be known, so assume the usual.
            session
            @ ("ncclLsaBarrierSession" | "ncclGinBarrierSession" | "ncclBarrierSession") => {
                *match session {
                    "ncclLsaBarrierSession" => &mut self.lsa_barriers,
                    "ncclGinBarrierSession" if !symbol.contains("ncclTeamTagWorld") => {
                        &mut self.rail_barriers
                    }
                    _ => &mut self.world_barriers,
                } = true;
                self.bare_world_barriers |= session == "ncclBarrierSession";
                self.residency = true;
                return false;
            }
            _ => {}
        }
        true
    }
}
