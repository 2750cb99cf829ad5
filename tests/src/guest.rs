//! Boots a kernel in QEMU and runs scenarios in it.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::lab;
use crate::load::Process;
use crate::profile::LATENCY_MS;

/// A guest that has hung is killed after this long.
const DEADLINE: Duration = Duration::from_secs(600);

/// Without `no_timer_check`, an x86 kernel panics if the emulator stalls while the kernel checks
/// that its timer ticks. `panic_on_warn` makes any warning fail the test.
pub const KERNEL_FLAGS: &str = "quiet no_timer_check panic_on_warn=1 cgmeter_guest";

/// A longer line on the console is data for the caller, and is printed only if it is the verdict.
const LONG_LINE_BYTES: usize = 1000;

/// With `-icount`, QEMU counts instructions. That makes the PMU exact, and the guest's time
/// independent of the host's.
const ARM_EXACT: &str = "-M virt -cpu neoverse-n1 -icount shift=1,sleep=off";

#[derive(Default)]
pub struct Guest {
    /// The lab's name for its kernel, which starts with the architecture.
    pub kernel: &'static str,
    /// A kernel from outside the lab, of that architecture.
    pub image: Option<PathBuf>,
    pub cpus: u32,
    pub memory_mib: u32,
    /// QEMU's options, if not the architecture's usual ones.
    pub machine: Option<&'static str>,
    /// More flags for the kernel's command line.
    pub flags: &'static str,
    /// Programs of the lab to put in `/usr/bin`, with their libraries. They need an x86 guest.
    pub programs: &'static [&'static str],
    /// Whether the guest has the throttled disk `vdc`.
    pub has_slow_disk: bool,
    /// Where that disk is kept, if it is to outlast the guest.
    pub kept_disk: Option<PathBuf>,
    /// Whether the guest has a throttled NVMe disk with two paths to it.
    pub has_multipath_disk: bool,
    /// How many more throttled disks it has, after the others.
    pub spare_disks: u8,
}

impl Guest {
    pub fn new(kernel: &'static str, cpus: u32) -> Self {
        Self { kernel, cpus, memory_mib: 512, ..Self::default() }
    }

    pub fn run(&self, scenarios: &[&str]) -> Result<()> {
        self.boot(scenarios, None)?;
        Ok(())
    }

    /// Runs the scenarios, and returns the console's text. The files in `overlay` are added to the
    /// guest's, or replace them.
    pub fn boot(&self, scenarios: &[&str], overlay: Option<&Path>) -> Result<String> {
        let dir = tempfile::tempdir()?;
        let initramfs = dir.path().join("initramfs");
        let log = dir.path().join("console");
        self.pack(scenarios, overlay, &initramfs)?;
        let mut command = self.qemu_command(&initramfs, dir.path())?;
        let mut emulator =
            Process::spawn(command.stdin(Stdio::null()).stdout(File::create(&log)?))?;

        // QEMU exits with 0 whatever happened inside, so only the console can tell.
        let began = Instant::now();
        let read_console =
            || fs::read(&log).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        while emulator.0.try_wait()?.is_none()
            && began.elapsed() < DEADLINE
            && !read_console()?.contains("the end")
        {
            std::thread::sleep(Duration::from_millis(50));
        }
        let console = read_console()?.replace('\r', "");
        for line in console.lines() {
            if line.len() < LONG_LINE_BYTES || line.starts_with("verdict") {
                println!("{line}");
            }
        }
        ensure!(console.contains("verdict: passed"), "the guest {} did not pass", self.kernel);
        ensure!(console.contains("tainted: 0\n"), "the guest {} ended tainted", self.kernel);
        Ok(console)
    }

    /// The command that boots the guest. The images of its disks are made in `dir`.
    fn qemu_command(&self, initramfs: &Path, dir: &Path) -> Result<Command> {
        let (emulator, console, machine) = match self.arch() {
            "amd64" => ("x86_64", "ttyS0", "-M q35"),
            "arm64" => ("aarch64", "ttyAMA0", ARM_EXACT),
            "s390x" => ("s390x", "ttysclp0", "-M s390-ccw-virtio -cpu max"),
            _ => ("ppc64", "hvc0", "-M pseries,x-vof=on -cpu power9 -vga none"),
        };
        let qemu = lab::part("qemu")?.join("usr");
        let mut command = Command::new(qemu.join(format!("bin/qemu-system-{emulator}")));
        command
            .args(self.machine.unwrap_or(machine).split(' '))
            .args("-accel tcg -nodefaults -display none -serial stdio -no-reboot".split(' '))
            .args(["-smp", &self.cpus.to_string(), "-m", &self.memory_mib.to_string()])
            .args(["-append", &format!("console={console} panic=-1 {KERNEL_FLAGS} {}", self.flags)])
            .arg("-kernel")
            .arg(self.image()?)
            .arg("-initrd")
            .arg(initramfs);
        for firmware in ["share/qemu", "share/seabios"] {
            command.arg("-L").arg(qemu.join(firmware));
        }
        if self.has_devices() {
            attach_disks(&mut command, &dir.join("swap"))?;
        }
        if self.has_slow_disk {
            let temporary_disk = dir.join("ext4");
            attach_slow_disk(&mut command, self.kept_disk.as_ref().unwrap_or(&temporary_disk))?;
        }
        if self.has_multipath_disk {
            attach_multipath_disk(&mut command);
        }
        for number in 0..self.spare_disks {
            attach_spare_disk(&mut command, &format!("spare{number}"));
        }
        Ok(command)
    }

    /// Writes the initramfs that runs `scenarios`.
    pub fn pack(&self, scenarios: &[&str], overlay: Option<&Path>, archive: &Path) -> Result<()> {
        let root = tempfile::tempdir()?;
        let root = root.path();
        let bin = root.join("bin");
        let built = lab::part(&format!("binaries/{}", self.arch()))?;
        fs::create_dir(&bin)?;
        fs::copy(lab::part(&format!("busybox/{}", self.arch()))?, bin.join("busybox"))?;
        for name in ["cgmeter", "load", "scenario"] {
            fs::copy(built.join(name), bin.join(name))?;
        }
        if self.has_devices() {
            copy_folder(&self.image()?.with_file_name("modules"), &root.join("modules"))?;
        }
        for name in self.programs {
            copy_program(&lab::part(name)?, root)?;
        }
        let init = root.join("init");
        fs::write(&init, include_str!("init.sh").replace("SCENARIOS", &scenarios.join(" ")))?;
        fs::set_permissions(init, fs::Permissions::from_mode(0o755))?;
        if let Some(overlay) = overlay {
            copy_folder(overlay, root)?;
        }
        // `cpio` comes with the emulator.
        lab::part("qemu")?;
        let mut cpio = Command::new("sh");
        cpio.args(["-c", "find . | cpio --quiet -o -H newc"]).current_dir(root);
        ensure!(cpio.stdout(File::create(archive)?).status()?.success(), "cpio failed");
        Ok(())
    }

    pub fn image(&self) -> Result<PathBuf> {
        match &self.image {
            Some(image) => Ok(image.clone()),
            None => Ok(lab::part(&format!("kernel/{}", self.kernel))?.join("image")),
        }
    }

    fn arch(&self) -> &str {
        self.kernel.split('-').next().unwrap_or_default()
    }

    fn has_devices(&self) -> bool {
        self.kernel.ends_with("-devices")
    }
}

/// `vda` keeps nothing, and takes so long over each request that the emulated CPU's own
/// slowness hardly shows in its times. `vdb` is for swap.
fn attach_disks(qemu: &mut Command, swap: &Path) -> Result<()> {
    File::create(swap)?.set_len(128 << 20)?;
    let slow = format!("driver=null-co,read-zeroes=on,latency-ns={}", LATENCY_MS * 1e6);
    let plain = format!("driver=file,filename={},cache.no-flush=on", swap.display());
    for (name, disk) in [("vda", slow), ("vdb", plain)] {
        qemu.args(["-blockdev", &format!("{disk},node-name={name}")]);
        qemu.args(["-device", &format!("virtio-blk-pci,drive={name}")]);
    }
    Ok(())
}

/// `vdc` has an ext4 file system. It serves 300 requests a second, and queues the rest.
fn attach_slow_disk(qemu: &mut Command, image: &Path) -> Result<()> {
    if !image.exists() {
        File::create(image)?.set_len(256 << 20)?;
        let mut mkfs = Command::new(lab::part("mkfs.ext4")?);
        mkfs.args(["-q", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0"]);
        ensure!(mkfs.arg(image).status()?.success(), "mkfs.ext4 failed");
    }
    let file = format!("file.driver=file,file.filename={},file.cache.no-flush=on", image.display());
    qemu.args(["-object", "throttle-group,id=slow,x-iops-total=300"]);
    qemu.args(["-blockdev", &format!("driver=throttle,throttle-group=slow,{file},node-name=vdc")]);
    qemu.args(["-device", "virtio-blk-pci,drive=vdc"]);
    Ok(())
}

/// The disk keeps nothing, serves 300 requests a second, and is reached through two controllers.
fn attach_multipath_disk(qemu: &mut Command) {
    let disk = "driver=throttle,throttle-group=nvme,file.driver=null-co,file.read-zeroes=on";
    qemu.args(["-object", "throttle-group,id=nvme,x-iops-total=300"]);
    qemu.args(["-blockdev", &format!("{disk},node-name=namespace")]);
    qemu.args(["-device", "nvme-subsys,id=subsystem"]);
    for _ in 0..2 {
        qemu.args(["-device", "nvme,serial=cgmeter,subsys=subsystem"]);
    }
    qemu.args(["-device", "nvme-ns,drive=namespace,shared=on"]);
}

/// The disk keeps nothing, takes 10 ms over a request, and serves 200 a second.
fn attach_spare_disk(qemu: &mut Command, name: &str) {
    let null = "file.driver=null-co,file.read-zeroes=on,file.latency-ns=10000000";
    let disk = format!("driver=throttle,throttle-group={name}-limit,{null},node-name={name}");
    qemu.args(["-object", &format!("throttle-group,id={name}-limit,x-iops-total=200")]);
    qemu.args(["-blockdev", &disk, "-device", &format!("virtio-blk-pci,drive={name}")]);
}

/// Copies a program and its shared libraries to the same paths below `root`.
fn copy_program(program: &Path, root: &Path) -> Result<()> {
    let libraries = String::from_utf8(Command::new("ldd").arg(program).output()?.stdout)?;
    let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
    let mut cp = Command::new("cp");
    cp.args(["--parents", "--dereference"]).arg(program).args(libraries).arg(root);
    ensure!(cp.status()?.success(), "cp failed");
    Ok(())
}

fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    ensure!(Command::new("cp").arg("-aT").args([from, to]).status()?.success(), "cp failed");
    Ok(())
}
