//! Keeps the verifier content with functions that are not inlined.

use core::arch::asm;

/// Clears `r0` as a function that returns nothing ends. The compiler may leave a pointer to the
/// stack there, and Linux 7.3 then finds that it "cannot return stack pointer to the caller".
pub struct ReturnsNothing;

impl Drop for ReturnsNothing {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it writes only the register that it declares.
        unsafe { asm!("r0 = 0", out("r0") _, options(nostack)) };
    }
}
