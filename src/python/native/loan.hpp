// A GPU's memory that another library views. Its kernels are queued on streams that the runtime
// cannot see, and may still run when the view has gone.
#pragma once

#include "python/native/handles.hpp"

namespace peerlane::python {

/// Makes or extends `loan`, for a view that is about to be made; off a GPU it does nothing. Once
/// the last copy of a loan has gone, the bytes are neither reused nor overwritten before the work
/// that is then queued on these has ended: the default stream, and the frameworks' current streams,
/// now and then. Any thread may drop it, at any time.
void lend(const PyBuffer& buffer, std::shared_ptr<Loan>& loan);

/// Ends the loans that were dropped during a graph capture, if that is over.
void retry_loans();

/// Waits until the memory that ended loans hold on that GPU is free. False if they have held
/// none of late, so that nothing can have changed.
bool await_returned_memory(int ordinal);

// These two need no GIL.

/// An operation that reads `buffer` after what `stream` holds, and does nothing.
Future<void> observe(const Buffer& buffer, Stream stream);

/// Makes later operations that write `buffer`, which is on that GPU, start after what `stream`
/// holds. It blocks if the buffer is marked, or the runtime takes no more work.
void order_writes_after(const Buffer& buffer, int ordinal, Stream stream);

}  // namespace peerlane::python
