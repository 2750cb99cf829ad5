//! A loop of exactly two instructions per iteration, so that its count is known.

use std::arch::asm;

pub fn execute(instructions: u64) {
    let iterations = (instructions / 2).max(1);
    // SAFETY: each loop only counts a register down.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("2: dec {0}", "jnz 2b", inout(reg) iterations => _);
        #[cfg(target_arch = "aarch64")]
        asm!("2: subs {0}, {0}, #1", "b.ne 2b", inout(reg) iterations => _);
        #[cfg(target_arch = "powerpc64")]
        asm!("2: addic. {0}, {0}, -1", "bne 2b", inout(reg) iterations => _, out("cr0") _, out("xer") _);
        #[cfg(target_arch = "s390x")]
        asm!("2: aghi {0}, -1", "jne 2b", inout(reg) iterations => _);
    }
}
