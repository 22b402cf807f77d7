//! A library that the tests preload into the daemon, to stand between it and the disk and the clock.
//!
//! Files in the folder `$FAULTS` steer it:
//!
//! | File | Effect |
//! | --- | --- |
//! | `hold` | A sync of the write-ahead log writes `held`, and waits until `hold` is gone. |
//! | `fail` | Every sync fails. |
//! | `skip` | A sync of the log does nothing, and says that it has worked. |
//! | `full` | Every write that would make a file longer fails. |
//! | `clock` | Holds the seconds to add to the wall clock. |
//! | `uptime` | The same, for the clock that time-outs go by |
//!
//! It writes `synced`, with how much of the log would outlast a loss of power.
#![allow(unsafe_code, reason = "it replaces functions of the C library")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

const RTLD_NEXT: *mut c_void = -1isize as _;
const EIO: c_int = 5;
const ENOSPC: c_int = 28;
/// By the number of the clock.
const CLOCK_FILES: [&str; 2] = ["clock", "uptime"];

/// Where the log's latest run of frames ends.
static WRITTEN: AtomicI64 = AtomicI64::new(0);

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn __errno_location() -> *mut c_int;
}

/// `F` must be the type of the C library's function of this name.
unsafe fn real<F: Copy>(name: &CStr) -> F {
    unsafe { std::mem::transmute_copy(&dlsym(RTLD_NEXT, name.as_ptr())) }
}

fn fail(error: c_int) -> c_int {
    // SAFETY: it is this thread's `errno`.
    unsafe { *__errno_location() = error };
    -1
}

fn file(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("FAULTS").unwrap_or_default()).join(name)
}

fn path_of(fd: c_int) -> PathBuf {
    fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default()
}

fn is_log(fd: c_int) -> bool {
    path_of(fd).extension().is_some_and(|extension| extension == "db-wal")
}

#[unsafe(no_mangle)]
extern "C" fn pwrite64(fd: c_int, bytes: *const c_void, count: usize, offset: i64) -> isize {
    let (end, path) = (offset + count as i64, path_of(fd));
    if !path.ends_with("synced") && file("full").exists() && path.metadata().is_ok_and(|it| end as u64 > it.len()) {
        return fail(ENOSPC) as isize;
    }
    match (is_log(fd), offset) {
        (true, 0) => WRITTEN.store(end, Ordering::SeqCst),
        (true, _) => _ = WRITTEN.fetch_max(end, Ordering::SeqCst),
        (false, _) => (),
    }
    // SAFETY: the arguments are passed on as they came.
    unsafe { real::<extern "C" fn(c_int, *const c_void, usize, i64) -> isize>(c"pwrite64")(fd, bytes, count, offset) }
}

/// Nothing has to reach the real disk, since the tests only pretend that the power goes.
#[unsafe(no_mangle)]
extern "C" fn fsync(fd: c_int) -> c_int {
    if file("fail").exists() {
        return fail(EIO);
    }
    let written = WRITTEN.load(Ordering::SeqCst);
    if is_log(fd) && written > 0 && !file("skip").exists() {
        while file("hold").exists() {
            let _ = fs::write(file("held"), "");
            std::thread::sleep(Duration::from_millis(2));
        }
        let synced = fs::File::options().write(true).create(true).truncate(false).open(file("synced"));
        let _ = synced.and_then(|synced| synced.write_all_at(&written.to_be_bytes(), 0));
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(fd: c_int) -> c_int {
    fsync(fd)
}

#[unsafe(no_mangle)]
extern "C" fn clock_gettime(clock: c_int, time: &mut [i64; 2]) -> c_int {
    // SAFETY: on 64-bit Linux a `timespec` is the seconds and the nanoseconds.
    let outcome = unsafe { real::<extern "C" fn(c_int, &mut [i64; 2]) -> c_int>(c"clock_gettime")(clock, time) };
    thread_local!(static IS_READING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    // Reading the file allocates, and an allocator may ask for the time.
    if let Some(name) = CLOCK_FILES.get(clock as usize)
        && !IS_READING.replace(true)
    {
        time[0] += fs::read_to_string(file(name)).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
        IS_READING.set(false);
    }
    outcome
}
