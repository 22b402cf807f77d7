//! Preloaded into a server, this makes every sync take 5 ms longer.

use std::ffi::{c_char, c_int, c_void};

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> extern "C" fn(c_int) -> c_int;
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    std::thread::sleep(std::time::Duration::from_millis(5));
    // SAFETY: -1 is `RTLD_NEXT`, which finds the C library's function, and that has this type.
    unsafe { dlsym(-1isize as _, c"fsync".as_ptr())(file) }
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    fsync(file)
}
