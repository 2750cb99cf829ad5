//! Looks up fields and constants in the kernel's BTF. It knows nothing of which ones we need.
//!
//! The types are read in place. A parser that builds an object for each of the kernel's 150,000
//! types takes 60 MiB, four times what the agent needs afterwards.

use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};

const PATH: &str = "/sys/kernel/btf/vmlinux";

const MAGIC: u16 = 0xeb9f;

/// With `kind_flag` set, a member's offset has the size of a bit field above its low 24 bits.
const BIT_OFFSET_BITS: u32 = 24;
const BIT_OFFSET_MASK: u32 = (1 << BIT_OFFSET_BITS) - 1;

/// The `BTF_KIND_*` numbers.
mod kind {
    pub const INT: u32 = 1;
    pub const PTR: u32 = 2;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const FWD: u32 = 7;
    pub const TYPEDEF: u32 = 8;
    pub const VOLATILE: u32 = 9;
    pub const CONST: u32 = 10;
    pub const RESTRICT: u32 = 11;
    pub const FUNC: u32 = 12;
    pub const FUNC_PROTO: u32 = 13;
    pub const VAR: u32 = 14;
    pub const DATASEC: u32 = 15;
    pub const FLOAT: u32 = 16;
    pub const DECL_TAG: u32 = 17;
    pub const TYPE_TAG: u32 = 18;
    pub const ENUM64: u32 = 19;
}

pub struct KernelTypes {
    bytes: Vec<u8>,
    /// Where each type's record starts. Ids count from 1.
    records: Vec<usize>,
    /// Where the string section starts.
    strings: usize,
}

/// A `btf_type`, and the words that follow it.
#[derive(Clone, Copy)]
struct BtfType<'a> {
    name: u32,
    kind: u32,
    /// Whether its members' offsets also hold the sizes of bit fields.
    has_bit_fields: bool,
    size_or_type: u32,
    rest: &'a [u8],
}

/// A part of a structure: its type, and how many bytes into the structure it lies.
#[derive(Clone, Copy)]
struct Member<'a> {
    record: BtfType<'a>,
    offset: u32,
    /// For a bit field, how many bits further.
    bit: Option<u32>,
}

impl KernelTypes {
    pub fn read() -> Result<Self> {
        match fs::read(PATH) {
            Ok(bytes) => Self::parse(bytes).with_context(|| format!("cannot parse {PATH}")),
            Err(err) if err.kind() == io::ErrorKind::NotFound => {
                bail!(
                    "this kernel has no BTF at {PATH}; use one built with CONFIG_DEBUG_INFO_BTF=y"
                )
            }
            Err(err) => Err(err).context(format!("cannot read {PATH}")),
        }
    }

    fn parse(bytes: Vec<u8>) -> Option<Self> {
        if !bytes.starts_with(&MAGIC.to_ne_bytes()) {
            return None;
        }
        let header = words::<6>(&bytes)?;
        let [_, header_len, types, types_len, strings, _] = header.map(|word| word as usize);
        let mut at = header_len + types;
        let mut records = Vec::new();
        while at < header_len + types + types_len {
            records.push(at);
            at += BtfType::HEAD_BYTES + BtfType::parse(bytes.get(at..)?)?.rest.len();
        }
        Some(Self { bytes, records, strings: header_len + strings })
    }

    /// The offset of a field such as `se.cfs_rq` or `subsys[3]`, which must be `size` bytes.
    pub fn offset(&self, structure: &str, path: &str, size: u32) -> Result<u32> {
        let field = self.find(structure, path).filter(|field| field.bit.is_none());
        let field = field.with_context(|| format!("this kernel has no `{structure}.{path}`"))?;
        let found = self.size_of(field.record);
        ensure!(found == Some(size), "this kernel's `{structure}.{path}` is not {size} bytes");
        Ok(field.offset)
    }

    /// For a one-bit field, the offset of the 32-bit word that holds it, and its bit in that.
    pub fn flag(&self, structure: &str, path: &str) -> Result<(u32, u32)> {
        let bits = self.find(structure, path).and_then(|field| Some(8 * field.offset + field.bit?));
        let bits = bits.with_context(|| format!("this kernel has no flag `{structure}.{path}`"))?;
        let bit = if cfg!(target_endian = "little") { bits % 32 } else { 31 - bits % 32 };
        Ok((bits / 32 * 4, 1 << bit))
    }

    pub fn has_field(&self, structure: &str, path: &str) -> bool {
        self.find(structure, path).is_some()
    }

    pub fn has_struct(&self, name: &str) -> bool {
        self.named(kind::STRUCT, name).is_some()
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.named(kind::FUNC, name).is_some()
    }

    /// The value of an enumerator.
    pub fn constant(&self, enumeration: &str, name: &str) -> Result<u32> {
        let mut values = self.named(kind::ENUM, enumeration).into_iter().flat_map(BtfType::items);
        let value =
            values.find_map(|[found, value]| self.string_equals(found, name).then_some(value));
        value.with_context(|| format!("this kernel has no `{name}`"))
    }

    pub fn controller_id(&self, controller: &str) -> Result<u32> {
        let name = format!("{}_cgrp_id", if controller == "blkio" { "io" } else { controller });
        self.constant("cgroup_subsys_id", &name)
    }

    fn find(&self, structure: &str, path: &str) -> Option<Member<'_>> {
        let whole = Member { record: self.named(kind::STRUCT, structure)?, offset: 0, bit: None };
        path.split(['.', '[']).try_fold(whole, |outer, step| match step.strip_suffix(']') {
            Some(index) => self.element(outer, index.parse().ok()?),
            None => self.member(outer, step),
        })
    }

    /// Finds a member of `outer` by its name, inside anonymous members too.
    fn member<'a>(&'a self, outer: Member<'a>, wanted: &str) -> Option<Member<'a>> {
        if ![kind::STRUCT, kind::UNION].contains(&outer.record.kind) {
            return None;
        }
        outer.record.items().find_map(|[name, id, placement]| {
            let has_bit_size = outer.record.has_bit_fields && placement >> BIT_OFFSET_BITS != 0;
            let bits =
                if outer.record.has_bit_fields { placement & BIT_OFFSET_MASK } else { placement };
            let is_bit_field = bits % 8 != 0 || has_bit_size;
            let offset = outer.offset + bits / 8;
            let bit = is_bit_field.then_some(bits % 8);
            let field = Member { record: self.resolve(id)?, offset, bit };
            match name {
                0 => self.member(field, wanted),
                _ => self.string_equals(name, wanted).then_some(field),
            }
        })
    }

    fn element<'a>(&'a self, array: Member<'a>, index: u32) -> Option<Member<'a>> {
        if array.record.kind != kind::ARRAY {
            return None;
        }
        let [id, _, len] = words(array.record.rest)?;
        if index >= len {
            return None;
        }
        let record = self.resolve(id)?;
        Some(Member { record, offset: array.offset + index * self.size_of(record)?, bit: None })
    }

    fn size_of(&self, record: BtfType<'_>) -> Option<u32> {
        match record.kind {
            kind::PTR => Some(size_of::<u64>() as u32),
            kind::ARRAY => {
                let [id, _, len] = words(record.rest)?;
                len.checked_mul(self.size_of(self.resolve(id)?)?)
            }
            _ => Some(record.size_or_type),
        }
    }

    /// The type, without its typedefs and qualifiers.
    fn resolve(&self, id: u32) -> Option<BtfType<'_>> {
        use kind::{CONST, RESTRICT, TYPE_TAG, TYPEDEF, VOLATILE};
        let start = *self.records.get(id.checked_sub(1)? as usize)?;
        let record = BtfType::parse(&self.bytes[start..])?;
        match record.kind {
            TYPEDEF | VOLATILE | CONST | RESTRICT | TYPE_TAG => self.resolve(record.size_or_type),
            _ => Some(record),
        }
    }

    fn named(&self, kind: u32, name: &str) -> Option<BtfType<'_>> {
        let mut records = self.records.iter().filter_map(|&at| BtfType::parse(&self.bytes[at..]));
        records.find(|record| record.kind == kind && self.string_equals(record.name, name))
    }

    /// Whether the string at the offset `string` in the string section is `text`.
    fn string_equals(&self, string: u32, text: &str) -> bool {
        let from_there = self.bytes.get(self.strings + string as usize..).unwrap_or_default();
        from_there.strip_prefix(text.as_bytes()).is_some_and(|rest| rest.starts_with(b"\0"))
    }
}

impl<'a> BtfType<'a> {
    const HEAD_BYTES: usize = 12;

    fn parse(bytes: &'a [u8]) -> Option<Self> {
        use kind::*;
        let [name, info, size_or_type] = words(bytes)?;
        // From its top bit down, `info` holds `kind_flag`, the kind and `vlen`.
        let kind = info >> 24 & 0x7f;
        let items = (info & 0xff_ffff) as usize;
        let len = match kind {
            PTR | FWD | TYPEDEF | VOLATILE | CONST | RESTRICT | FUNC | FLOAT | TYPE_TAG => 0,
            INT | VAR | DECL_TAG => 4,
            ARRAY => 12,
            ENUM | FUNC_PROTO => 8 * items,
            STRUCT | UNION | DATASEC | ENUM64 => 12 * items,
            _ => return None,
        };
        let rest = bytes.get(Self::HEAD_BYTES..Self::HEAD_BYTES + len)?;
        Some(Self { name, kind, has_bit_fields: info >> 31 != 0, size_or_type, rest })
    }

    /// Its members or enumerators, of `N` words each.
    fn items<const N: usize>(self) -> impl Iterator<Item = [u32; N]> + 'a {
        self.rest.chunks_exact(4 * N).filter_map(words)
    }
}

fn words<const N: usize>(bytes: &[u8]) -> Option<[u32; N]> {
    let (words, _) = bytes.as_chunks();
    Some(words.first_chunk::<N>()?.map(u32::from_ne_bytes))
}

#[cfg(test)]
mod tests {
    use super::kind::*;
    use super::*;

    const STRINGS: &str = "\0int\0task\0pid\0flag\0ids\0state\0on\0";

    /// `struct task { const int pid; int flag : 1; union { int ids[4]; }; }`, `enum state { on = 7 }`
    fn btf() -> Vec<u8> {
        let name = |name: &str| STRINGS.find(&format!("\0{name}\0")).unwrap() as u32 + 1;
        let members = [name("pid"), 2, 0, name("flag"), 1, 1 << 24 | 32, 0, 4, 64];
        let types = [
            &[name("int"), INT << 24, 4, 32][..],
            &[0, CONST << 24, 1],
            &[0, ARRAY << 24, 0, 1, 1, 4],
            &[0, UNION << 24 | 1, 16, name("ids"), 3, 0],
            &[name("task"), 1 << 31 | STRUCT << 24 | 3, 24],
            &members,
            &[name("state"), ENUM << 24 | 1, 4, name("on"), 7],
        ]
        .concat();
        let magic = bytemuck::cast([MAGIC, 0]);
        let len = 4 * types.len() as u32;
        let words = [&[magic, 24, 0, len, len, STRINGS.len() as u32], &types[..]].concat();
        [bytemuck::cast_slice(&words), STRINGS.as_bytes()].concat()
    }

    #[test]
    fn fields_are_found_through_qualifiers_arrays_and_anonymous_members() {
        let types = KernelTypes::parse(btf()).unwrap();
        let offset = |path, size| types.offset("task", path, size).map_err(|err| err.to_string());
        assert_eq!([offset("pid", 4), offset("ids", 16), offset("ids[3]", 4)], [0, 8, 20].map(Ok));
        assert_eq!(offset("pid", 8).unwrap_err(), "this kernel's `task.pid` is not 8 bytes");
        for absent in ["flag", "pi", "ids[4]", "pid[0]", "ids.pid"] {
            assert_eq!(offset(absent, 4), Err(format!("this kernel has no `task.{absent}`")));
        }
        assert_eq!(types.constant("state", "on").unwrap(), 7);
        assert!(types.has_struct("task") && !types.has_struct("state"));
    }

    #[test]
    fn types_that_are_cut_short_are_refused() {
        let whole = btf();
        for len in 0..whole.len() - STRINGS.len() {
            assert!(KernelTypes::parse(whole[..len].to_vec()).is_none(), "{len} bytes");
        }
    }
}
