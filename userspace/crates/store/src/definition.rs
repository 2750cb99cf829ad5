//! What many rows share: workloads and setups. Each is stored once, and a row has only its number.

use std::sync::Arc;

use cgmeter_model::{Setup, Workload};
use foldhash::HashMap;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Definition {
    Workload(Arc<Workload>),
    Setup(Arc<Setup>),
}

/// Gives a writer the numbers of definitions. None of them is zero.
pub trait Numbering {
    fn workload(&mut self, workload: &Arc<Workload>) -> u64;
    fn setup(&mut self, setup: &Arc<Setup>) -> u64;
}

/// Gives a reader the definitions of numbers.
pub trait Lookup {
    fn workload(&mut self, number: u64) -> Option<Arc<Workload>>;
    fn setup(&mut self, number: u64) -> Option<Arc<Setup>>;
}

impl Definition {
    /// About how much memory it takes. That is more than it takes as CBOR, which the limits rely on.
    pub fn footprint_bytes(&self) -> usize {
        /// A CPU's number takes one byte as CBOR, and four in memory. Nothing else grows more.
        const BYTES_PER_CBOR_BYTE: usize = 4;
        match self {
            Self::Workload(workload) => workload.footprint_bytes(),
            Self::Setup(setup) => {
                let mut cbor = Vec::new();
                // Writing to memory cannot fail.
                let _ = ciborium::into_writer(setup, &mut cbor);
                size_of::<Setup>() + BYTES_PER_CBOR_BYTE * cbor.len()
            }
        }
    }

    /// Whether anything but this holds it.
    pub(crate) fn is_shared(&self) -> bool {
        match self {
            Self::Workload(workload) => Arc::strong_count(workload) > 1,
            Self::Setup(setup) => Arc::strong_count(setup) > 1,
        }
    }
}

impl Lookup for &HashMap<u64, Definition> {
    fn workload(&mut self, number: u64) -> Option<Arc<Workload>> {
        let Definition::Workload(workload) = self.get(&number)? else { return None };
        Some(workload.clone())
    }

    fn setup(&mut self, number: u64) -> Option<Arc<Setup>> {
        let Definition::Setup(setup) = self.get(&number)? else { return None };
        Some(setup.clone())
    }
}
