//! The embedded BPF object, and the edits that fit it to this kernel and these events.

use std::mem::offset_of;
use std::ops::Range;

use anyhow::{Context, Result, anyhow};
use bytemuck::{Pod, Zeroable};
use cgmeter_abi::{Config, KernelRow, Offsets, PLACEHOLDER};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

#[cfg(target_endian = "little")]
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../../ebpf/objects/cgmeter.bpfel.o");
#[cfg(target_endian = "big")]
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../../ebpf/objects/cgmeter.bpfeb.o");

/// A `bpf_insn`.
#[repr(C, packed)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// The start of a `bpf_map_def`.
#[repr(C)]
struct MapDefinition {
    map_type: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    map_flags: u32,
}

/// The hash maps that otherwise allocate each element as it is inserted.
const GROWING_MAPS: [&str; 2] = ["ROWS", "USAGE"];

/// A copy of the object with this kernel's offsets, and with rows as long as the events need.
pub fn fitted(config: &Config, preallocate: bool) -> Result<Vec<u8>> {
    let elf = object::File::parse(OBJECT).map_err(|err| anyhow!("{err}"))?;
    let mut object = OBJECT.to_vec();
    for section in code_sections(&elf) {
        fill_in_offsets(bytemuck::cast_slice_mut(&mut object[section]), &config.offsets)?;
    }
    let row_size = KernelRow::size_with(config.events as usize) as u32;
    set(&mut object, "ROWS", offset_of!(MapDefinition, value_size), row_size)?;
    if preallocate {
        for map in GROWING_MAPS {
            // This clears `BPF_F_NO_PREALLOC`.
            set(&mut object, map, offset_of!(MapDefinition, map_flags), 0)?;
        }
    }
    Ok(object)
}

/// Turns a hash map into an LRU map in which each CPU has elements of its own.
pub fn divide_among_cpus(object: &mut [u8], map: &str) -> Result<()> {
    const BPF_MAP_TYPE_LRU_HASH: u32 = 9;
    const BPF_F_NO_COMMON_LRU: u32 = 2;
    set(object, map, offset_of!(MapDefinition, map_type), BPF_MAP_TYPE_LRU_HASH)?;
    set(object, map, offset_of!(MapDefinition, map_flags), BPF_F_NO_COMMON_LRU)
}

/// Sets a field of a map's definition in a copy of the object. aya has no counterpart of libbpf's
/// `bpf_map__set_type`, `bpf_map__set_value_size` or `bpf_map__set_map_flags`.
fn set(object: &mut [u8], map: &str, field: usize, value: u32) -> Result<()> {
    let elf = object::File::parse(OBJECT).map_err(|err| anyhow!("{err}"))?;
    let at = definition(&elf, map).with_context(|| format!("the BPF object has no `{map}`"))?;
    object[at + field..][..size_of::<u32>()].copy_from_slice(&value.to_ne_bytes());
    Ok(())
}

fn code_sections(elf: &object::File<'_>) -> Vec<Range<usize>> {
    let code = elf.sections().filter(|section| section.kind() == SectionKind::Text);
    let code = code.filter_map(|section| section.file_range());
    code.map(|(start, len)| start as usize..(start + len) as usize).collect()
}

/// Where in the object a map's definition is.
fn definition(elf: &object::File<'_>, map: &str) -> Option<usize> {
    let symbol = elf.symbol_by_name(map)?;
    let (section, _) = elf.section_by_index(symbol.section_index()?).ok()?.file_range()?;
    Some((section + symbol.address()) as usize)
}

/// Does what a CO-RE relocation would, so that reading a kernel field is one instruction.
fn fill_in_offsets(code: &mut [Instruction], offsets: &Offsets) -> Result<()> {
    const CLASS_MASK: u8 = 0b111;
    const BPF_LDX: u8 = 1;
    let offsets: &[u32] = bytemuck::cast_slice(std::slice::from_ref(offsets));
    for load in code.iter_mut().filter(|instruction| instruction.code & CLASS_MASK == BPF_LDX) {
        if let Ok(place) = usize::try_from(i32::from(load.offset) - PLACEHOLDER as i32) {
            let offset = offsets.get(place / size_of::<u32>()).context("an unknown placeholder")?;
            load.offset = i16::try_from(*offset).map_err(|_| {
                anyhow!(
                    "this kernel has a field {offset} bytes into its structure, beyond BPF's reach"
                )
            })?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOAD: u8 = 0x79;
    const JUMP: u8 = 0x05;

    fn check(code: u8, offset: usize, task_cgroups: u32) -> Result<i16> {
        let mut code = [Instruction { code, offset: offset as i16, ..Zeroable::zeroed() }];
        fill_in_offsets(&mut code, &Offsets { task_cgroups, ..Zeroable::zeroed() })?;
        Ok(code[0].offset)
    }

    #[test]
    fn only_a_load_with_a_placeholder_changes_and_only_to_what_fits() {
        let placeholder = PLACEHOLDER + offset_of!(Offsets, task_cgroups);
        assert_eq!(check(LOAD, placeholder, 2400).unwrap(), 2400);
        assert_eq!(check(LOAD, 8, 2400).unwrap(), 8);
        assert_eq!(check(JUMP, placeholder, 2400).unwrap(), placeholder as i16);
        assert!(check(LOAD, placeholder, 40_000).unwrap_err().to_string().contains("40000"));
    }
}
