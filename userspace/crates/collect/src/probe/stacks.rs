//! Samples the kernel stacks of sleeping tasks, and names the functions in them.
//!
//! While a program that reads stacks is loaded, the kernel keeps buffers for every possible CPU, and
//! refuses to change `kernel.perf_event_max_stack`. So that program is loaded only for a look.

use std::collections::HashMap;
use std::ffi::CStr;

use anyhow::Result;
use aya::Btf;
use aya::programs::{RawTracePoint, RawTracePointRunOptions, TestRun};
use aya_obj::btf::{BtfKind, BtfType, Func, FuncLinkage};
use cgmeter_abi::stalls::{SYMBOL_BYTES, SampledTask};

use super::programs::{Programs, explain};
use super::sys::RawMap;

const SAMPLE: &str = "sample_stacks";
const NAME: &str = "name_function";

/// The kernel function whose id stands for the task iterator when a program is loaded.
const TASK_ITERATOR: &str = "bpf_iter_task";

/// The cache of function names is emptied when it holds this many.
const MOST_FUNCTION_NAMES: usize = 4096;

pub struct StackSampler {
    iterator_btf_id: u32,
    symbol: RawMap<u32>,
    names: HashMap<u64, String>,
}

impl StackSampler {
    /// Fails if this kernel does not accept the programs.
    pub fn new(programs: &mut Programs, btf: &Btf) -> Result<Self> {
        programs.load_task_iterator(SAMPLE, btf)?;
        programs.unload(SAMPLE);
        programs.get::<RawTracePoint>(NAME)?.load().map_err(explain)?;
        Ok(Self {
            iterator_btf_id: btf.id_by_type_name_kind(TASK_ITERATOR, BtfKind::Func)?,
            symbol: programs.take_raw_map("SYMBOL")?,
            names: HashMap::new(),
        })
    }

    pub fn load(&self, programs: &mut Programs) -> Result<()> {
        let btf = btf_of_one_function(TASK_ITERATOR, self.iterator_btf_id);
        programs.load_task_iterator(SAMPLE, &btf)
    }

    pub fn unload(&self, programs: &mut Programs) {
        programs.unload(SAMPLE);
    }

    pub fn sample(&self, programs: &mut Programs) -> Result<Vec<SampledTask>> {
        programs.iterate(SAMPLE)
    }

    /// The kernel function that holds `address`, without its module or any suffix of the compiler's.
    pub fn function_at(&mut self, programs: &mut Programs, address: u64) -> Result<&str> {
        if self.names.len() >= MOST_FUNCTION_NAMES {
            self.names.clear();
        }
        if !self.names.contains_key(&address) {
            let mut options = RawTracePointRunOptions::new();
            options.args[0] = address;
            programs.get::<RawTracePoint>(NAME)?.test_run(options)?;
            let bytes: [u8; SYMBOL_BYTES] = self.symbol.get(0)?;
            let symbol = CStr::from_bytes_until_nul(&bytes)?.to_string_lossy();
            let name = symbol.split([' ', '.']).next().unwrap_or_default();
            self.names.insert(address, name.to_owned());
        }
        Ok(&self.names[&address])
    }
}

/// A BTF in which only this function can be found, with this id. aya wants a BTF to look the id up in,
/// and the kernel's is too large to keep, or to parse for each look.
fn btf_of_one_function(name: &str, id: u32) -> Btf {
    let mut btf = Btf::new();
    for _ in 1..id {
        btf.add_type(BtfType::Unknown);
    }
    let name_offset = btf.add_string(name);
    btf.add_type(BtfType::Func(Func::new(name_offset, 0, FuncLinkage::Static)));
    btf
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_function_keeps_the_kernels_id() {
        let btf = btf_of_one_function(TASK_ITERATOR, 54_321);
        assert_eq!(btf.id_by_type_name_kind(TASK_ITERATOR, BtfKind::Func).unwrap(), 54_321);
    }
}
