//! What the page calls. JSON goes both ways through one buffer, so no bindings need generating.

#![expect(unsafe_code, reason = "nothing else in the module has these names")]

use std::cell::RefCell;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Gives the buffer this length, and says where it is.
#[unsafe(no_mangle)]
pub extern "C" fn playground_buffer(length: usize) -> *mut u8 {
    BUFFER.with_borrow_mut(|buffer| {
        buffer.resize(length, 0);
        buffer.as_mut_ptr()
    })
}

/// Replaces the question in the buffer with its answer, and returns the length of that.
#[unsafe(no_mangle)]
pub extern "C" fn playground_answer() -> usize {
    BUFFER.with_borrow_mut(|buffer| {
        *buffer = crate::answer(buffer).to_string().into_bytes();
        buffer.len()
    })
}
