//! Making a comm from an MPI communicator.

use mpi::traits::{Communicator, Root};

use super::Comm;
use crate::{Config, Error, Result, UniqueId};

impl Comm {
    /// A comm with the ranks of an MPI communicator, all of which must call this.
    ///
    /// MPI is used for one broadcast, on the calling thread, and never again: the comm may outlive
    /// MPI, and any threading level will do.
    #[track_caller]
    pub fn from_mpi(communicator: &impl Communicator) -> Result<Self> {
        Self::from_mpi_with(communicator, &Config::new())
    }

    /// Like [`from_mpi`](Self::from_mpi), with settings.
    #[track_caller]
    pub fn from_mpi_with(communicator: &impl Communicator, config: &Config) -> Result<Self> {
        if communicator.test_inter() {
            return Err(Error::invalid(
                "from_mpi",
                "an inter-communicator must be merged first",
            ));
        }
        // Rank 0 broadcasts even if it has no id, so that the others are not left waiting.
        let made = (communicator.rank() == 0).then(UniqueId::new).transpose();
        let mut bytes = match &made {
            Ok(Some(id)) => id.to_bytes(),
            _ => [0; UniqueId::LEN],
        };
        communicator
            .process_at_rank(0)
            .broadcast_into(&mut bytes[..]);
        let _open_until_joined = made?;
        let id = UniqueId::from_bytes(&bytes).map_err(|_| {
            Error::invalid(
                "from_mpi",
                "rank 0 could not open a meeting point; see its error",
            )
        })?;
        Self::from_id(
            &id,
            communicator.rank() as usize,
            communicator.size() as usize,
            config,
        )
    }
}
