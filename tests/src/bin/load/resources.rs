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

#[repr(align(4096))]
struct Block([u8; BLOCK_BYTES]);

impl Work {
    pub fn run(self) -> Result<()> {
        let mut block = Box::new(Block([1; BLOCK_BYTES]));
        let offsets = |blocks| (0..blocks).map(|number| number * BLOCK_BYTES as u64);
        match self {
            Self::ReadDisk { disk, blocks } => {
                let disk = open(&disk, libc::O_DIRECT)?;
                offsets(blocks).try_for_each(|at| disk.read_exact_at(&mut block.0, at))?;
            }
            Self::WriteDisk { disk, blocks, flush } => {
                let disk = open(&disk, libc::O_DIRECT)?;
                for at in offsets(blocks) {
                    disk.write_all_at(&block.0, at)?;
                    flush.then(|| disk.sync_data()).transpose()?;
                }
            }
            Self::DirtyDisk { disk, blocks } => {
                let disk = open(&disk, 0)?;
                offsets(blocks).try_for_each(|at| disk.write_all_at(&block.0, at))?;
            }
            Self::Touch { mib, rounds } => {
                rustix::thread::disable_transparent_huge_pages(true)?;
                let mut memory = vec![0_u8; mib << 20];
                for round in 1..=rounds {
                    memory.chunks_mut(4096).for_each(|page| page[0] = round);
                    std::hint::black_box(&mut memory);
                }
            }
            Self::Grow { mib } => loop {
                std::hint::black_box(vec![1_u8; mib << 20]);
            },
            Self::Reread { disk, mib } => {
                let (disk, mut chunk) = (File::open(disk)?, vec![0; 1 << 20]);
                (0..mib).try_for_each(|at| disk.read_exact_at(&mut chunk, at << 20))?;
                rustix::fs::fadvise(&disk, 0, None, rustix::fs::Advice::Random)?;
                println!("ready");
                read_at_random(&disk, mib)?;
            }
            Self::Seek { disk, threads } => {
                let disk = open(&disk, libc::O_DIRECT)?;
                std::thread::scope(|scope| {
                    (1..threads).for_each(|_| drop(scope.spawn(|| read_at_random(&disk, 64))));
                    read_at_random(&disk, 64)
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
                stay();
            }
        }
        Ok(())
    }
}

fn open(disk: &Path, flags: i32) -> Result<File> {
    Ok(File::options().read(true).write(true).custom_flags(flags).open(disk)?)
}

fn read_at_random(disk: &File, mib: u64) -> Result<()> {
    let (mut block, size) = (Box::new(Block([0; BLOCK_BYTES])), BLOCK_BYTES as u64);
    loop {
        disk.read_exact_at(&mut block.0, size * fastrand::u64(..(mib << 20) / size))?;
    }
}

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
    stay();
    Ok(())
}

fn stay() {
    println!("done");
    std::thread::sleep(Duration::MAX);
}
