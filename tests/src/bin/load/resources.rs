//! Known amounts of disk I/O, paging and network traffic.

use std::fs::{self, File};
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_tests::profile::{BLOCK_BYTES, DATAGRAM_BYTES};
use cgmeter_tests::wait_until;
use clap::Subcommand;

/// Writing a byte this often touches every page, whatever the page size.
const SMALLEST_PAGE_BYTES: usize = 4096;

/// How much of the disk `seek` reads from.
const SEEK_MIB: u64 = 64;

#[derive(Subcommand)]
pub enum Work {
    /// Read blocks one at a time, past the page cache
    ReadDisk { disk: PathBuf, blocks: u64 },
    /// Write blocks one at a time, past the page cache
    WriteDisk {
        disk: PathBuf,
        blocks: u64,
        /// Flush the disk's cache after each
        #[arg(long)]
        flush: bool,
    },
    /// Write blocks to the page cache, and leave them to writeback
    DirtyDisk { disk: PathBuf, blocks: u64 },
    /// Write to each page of this much memory, round after round
    Touch { mib: usize, rounds: u8 },
    /// Take this much memory and give it back, until killed
    Grow { mib: usize },
    /// Read this much of a disk into the page cache and print a line, and then read blocks of it at
    /// random until killed
    Reread { disk: PathBuf, mib: u64 },
    /// Read blocks at random, past the page cache, until killed
    Seek {
        disk: PathBuf,
        #[arg(long, default_value = "1")]
        threads: u32,
    },
    /// In a new network namespace, print a line, wait for a veth, and broadcast datagrams to port 7
    /// until killed
    Flood,
    /// In a new network namespace, wait for a veth and exchange datagrams with 10.0.0.1:7;
    /// prints a line when ready and when done, and stays until killed
    Exchange { datagrams: u32 },
    /// Sleep in this process's network namespace, until killed
    Join { pid: u32 },
}

/// A buffer that is aligned as `O_DIRECT` needs.
#[repr(align(4096))]
pub struct Block(pub [u8; BLOCK_BYTES]);

impl Work {
    pub fn run(self) -> Result<()> {
        let mut block = Box::new(Block([1; BLOCK_BYTES]));
        let offsets = |blocks| (0..blocks).map(|number| number * BLOCK_BYTES as u64);
        match self {
            Self::ReadDisk { disk, blocks } => {
                let disk = open(&disk, libc::O_DIRECT)?;
                for offset in offsets(blocks) {
                    disk.read_exact_at(&mut block.0, offset)?;
                }
            }
            Self::WriteDisk { disk, blocks, flush } => {
                let disk = open(&disk, libc::O_DIRECT)?;
                for offset in offsets(blocks) {
                    disk.write_all_at(&block.0, offset)?;
                    if flush {
                        disk.sync_data()?;
                    }
                }
            }
            Self::DirtyDisk { disk, blocks } => {
                let disk = open(&disk, 0)?;
                for offset in offsets(blocks) {
                    disk.write_all_at(&block.0, offset)?;
                }
            }
            Self::Touch { mib, rounds } => {
                rustix::thread::disable_transparent_huge_pages(true)?;
                let mut memory = vec![0_u8; mib << 20];
                for round in 1..=rounds {
                    for page in memory.chunks_mut(SMALLEST_PAGE_BYTES) {
                        page[0] = round;
                    }
                    std::hint::black_box(&mut memory);
                }
            }
            Self::Grow { mib } => loop {
                std::hint::black_box(vec![1_u8; mib << 20]);
            },
            Self::Reread { disk, mib } => {
                let disk = File::open(disk)?;
                let mut chunk = vec![0; 1 << 20];
                for offset_mib in 0..mib {
                    disk.read_exact_at(&mut chunk, offset_mib << 20)?;
                }
                rustix::fs::fadvise(&disk, 0, None, rustix::fs::Advice::Random)?;
                println!("ready");
                read_at_random(&disk, mib)?;
            }
            Self::Seek { disk, threads } => {
                let disk = open(&disk, libc::O_DIRECT)?;
                std::thread::scope(|scope| {
                    for _ in 1..threads {
                        scope.spawn(|| read_at_random(&disk, SEEK_MIB));
                    }
                    read_at_random(&disk, SEEK_MIB)
                })?;
            }
            Self::Flood => {
                let socket = socket_behind_a_veth()?;
                socket.set_broadcast(true)?;
                loop {
                    socket.send_to(&[0; DATAGRAM_BYTES], "10.0.0.255:7")?;
                }
            }
            Self::Exchange { datagrams } => exchange(datagrams)?,
            Self::Join { pid } => {
                let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
                rustix::thread::move_into_link_name_space(namespace.as_fd(), None)?;
                report_done_and_sleep();
            }
        }
        Ok(())
    }
}

fn open(disk: &Path, flags: i32) -> Result<File> {
    Ok(File::options().read(true).write(true).custom_flags(flags).open(disk)?)
}

fn read_at_random(disk: &File, mib: u64) -> Result<()> {
    let mut block = Box::new(Block([0; BLOCK_BYTES]));
    let block_bytes = BLOCK_BYTES as u64;
    let blocks = (mib << 20) / block_bytes;
    loop {
        disk.read_exact_at(&mut block.0, block_bytes * fastrand::u64(..blocks))?;
    }
}

/// Enters a new network namespace, prints a line, and waits for the test to put `veth0` there.
fn socket_behind_a_veth() -> Result<UdpSocket> {
    // SAFETY: it takes no pointer.
    ensure!(unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0, std::io::Error::last_os_error());
    fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1")?;
    println!("ready");
    wait_until("a veth", || Ok(fs::read_to_string("/proc/self/net/dev")?.contains("veth0")))?;
    let script = "ip addr add 10.0.0.2/24 dev veth0 && ip link set veth0 up";
    ensure!(Command::new("sh").args(["-c", script]).status()?.success(), "`{script}` failed");
    Ok(UdpSocket::bind("10.0.0.2:0")?)
}

fn exchange(datagrams: u32) -> Result<()> {
    let socket = socket_behind_a_veth()?;
    socket.set_read_timeout(Some(cgmeter_tests::PATIENCE))?;
    for _ in 0..datagrams {
        socket.send_to(&[0; DATAGRAM_BYTES], "10.0.0.1:7")?;
        socket.recv(&mut [0])?;
    }
    report_done_and_sleep();
    Ok(())
}

fn report_done_and_sleep() {
    println!("done");
    std::thread::sleep(Duration::MAX);
}
