//! The kernel's own account of a task, by the netlink interface that `getdelays` uses.

use anyhow::{Context, Result, ensure};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netlink, recv, send, socket};

// From `linux/netlink.h`.
const NLM_F_REQUEST: u16 = 1;
const NLA_HDRLEN: usize = 4;
const NLA_TYPE_MASK: u16 = 0x3fff;

// From `linux/genetlink.h`.
const GENL_ID_CTRL: u16 = 16;
const CTRL_CMD_GETFAMILY: u8 = 3;
const CTRL_ATTR_FAMILY_ID: u16 = 1;
const CTRL_ATTR_FAMILY_NAME: u16 = 2;

// From `linux/taskstats.h`.
const TASKSTATS_CMD_GET: u8 = 1;
const TASKSTATS_CMD_ATTR_PID: u16 = 1;
const TASKSTATS_TYPE_STATS: u16 = 3;
const TASKSTATS_TYPE_AGGR_PID: u16 = 4;

/// A `struct taskstats`.
pub struct Taskstats(Vec<u8>);

impl Taskstats {
    /// Offsets of fields. Each delay's total follows its count.
    pub const CPU_COUNT: usize = 16;
    pub const BLKIO_COUNT: usize = 32;
    pub const SWAPIN_COUNT: usize = 48;
    pub const CPU_RUN_REAL: usize = 64;
    pub const CPU_RUN_VIRTUAL: usize = 72;
    pub const MINFLT: usize = 168;
    pub const MAJFLT: usize = 176;
    pub const FREEPAGES_COUNT: usize = 312;

    pub fn of(tid: u32) -> Result<Self> {
        let reply =
            ask(GENL_ID_CTRL, CTRL_CMD_GETFAMILY, CTRL_ATTR_FAMILY_NAME, b"TASKSTATS\0\0\0")?;
        let family = u16::from_ne_bytes(attribute(&reply, CTRL_ATTR_FAMILY_ID)?.try_into()?);
        let reply = ask(family, TASKSTATS_CMD_GET, TASKSTATS_CMD_ATTR_PID, &tid.to_ne_bytes())?;
        let aggregate = attribute(&reply, TASKSTATS_TYPE_AGGR_PID)?;
        Ok(Self(attribute(aggregate, TASKSTATS_TYPE_STATS)?.to_vec()))
    }

    /// The 64-bit field at this offset.
    pub fn get(&self, offset: usize) -> f64 {
        u64::from_ne_bytes(std::array::from_fn(|byte| self.0[offset + byte])) as f64
    }
}

/// Sends a command with one attribute, and returns the reply's attributes.
fn ask(family: u16, command: u8, kind: u16, value: &[u8]) -> Result<Vec<u8>> {
    /// The size of an `nlmsghdr` and a `genlmsghdr`.
    const HEADERS: usize = 20;
    const VERSION: u8 = 1;
    let netlink = socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::GENERIC))?;
    let attribute_bytes = NLA_HDRLEN + value.len();
    let mut message = Vec::new();
    // The `nlmsghdr`, whose sequence number and port are zero.
    message.extend(((HEADERS + attribute_bytes) as u32).to_ne_bytes());
    message.extend(family.to_ne_bytes());
    message.extend(NLM_F_REQUEST.to_ne_bytes());
    message.extend([0; 8]);
    // The `genlmsghdr`.
    message.extend([command, VERSION, 0, 0]);
    // The attribute.
    message.extend((attribute_bytes as u16).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend(value);
    send(&netlink, &message, SendFlags::empty())?;
    let mut reply = [0; 4096];
    let (length, _) = recv(&netlink, &mut reply, RecvFlags::empty())?;
    // An error comes back with a type of its own, in place of the family.
    let reply_type = u16::from_ne_bytes([reply[4], reply[5]]);
    ensure!(reply_type == family, "netlink refused the command {command}");
    Ok(reply[HEADERS..length].to_vec())
}

/// The value of the first attribute of the type `wanted`.
fn attribute(mut attributes: &[u8], wanted: u16) -> Result<&[u8]> {
    loop {
        let header: [u8; NLA_HDRLEN] =
            *attributes.first_chunk().context("an attribute is missing")?;
        let length = usize::from(u16::from_ne_bytes([header[0], header[1]]));
        let kind = u16::from_ne_bytes([header[2], header[3]]) & NLA_TYPE_MASK;
        if kind == wanted {
            return Ok(&attributes[NLA_HDRLEN..length]);
        }
        attributes = &attributes[length.next_multiple_of(4)..];
    }
}
