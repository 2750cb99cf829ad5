//! A loop whose number of instructions is known, to check a counter against.

#![expect(unsafe_code, reason = "no compiler promises the length of a loop")]

use std::arch::asm;

/// Whether [`execute_instructions`] is exact on this architecture.
pub const HAS_EXACT_LOOP: bool = cfg!(any(
    target_arch = "x86_64",
    target_arch = "aarch64",
    target_arch = "powerpc64",
    target_arch = "s390x"
));

/// Executes this many instructions, two in each iteration of a loop.
pub fn execute_instructions(instructions: u64) {
    let iterations = (instructions / 2).max(1);
    // SAFETY: each loop only counts a register down.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => { asm!("2: dec {0}", "jnz 2b", inout(reg) iterations => _); }
            target_arch = "aarch64" => { asm!("2: subs {0}, {0}, #1", "b.ne 2b", inout(reg) iterations => _); }
            target_arch = "powerpc64" => {
                asm!("2: addic. {0}, {0}, -1", "bne 2b", inout(reg) iterations => _, out("cr0") _, out("xer") _);
            }
            target_arch = "s390x" => { asm!("2: aghi {0}, -1", "jne 2b", inout(reg) iterations => _); }
            _ => { for _ in 0..iterations { asm!(""); } }
        }
    }
}
