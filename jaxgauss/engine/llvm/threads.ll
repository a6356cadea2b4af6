; The handler that XLA calls for every kernel. `ffi.runtime` fills in the offsets and sizes.
;
; Threads claim chunks of the work from a counter, so the caller waits only for chunks that another
; thread has begun. A helper that starts late finds none, and touches nothing but the job, which is
; freed by whoever leaves it last.

; Chunks claimed, chunks finished, threads that hold the job, chunks, the call's frame, the kernel,
; the bytes of its working memory, and a lock. After those come the floating-point settings.
%Fields = type {i64, i64, i64, i64, ptr, ptr, i64, ptr}
%Request = type {i64, ptr, ptr, ptr, ptr}
%Job = type {i64, i64, i64, i64, ptr, ptr, i64, ptr, [512 x i8]}
@message = private constant [39 x i8] c"jaxgauss has no memory to run a kernel\00"
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare void @PyThread_free_lock(ptr)

define private ptr @field(ptr %base, i64 %offset) {
  %place = getelementptr i8, ptr %base, i64 %offset
  %value = load ptr, ptr %place
  ret ptr %value
}

; From this size the C library maps fresh pages for every call, so they had better be large ones.
define private ptr @working_memory(i64 %size) {
  %memory = call ptr @malloc(i64 %size)
  %fresh = icmp sge i64 %size, 33554432
  br i1 %fresh, label %large, label %end
large:
  call void @advise(ptr %memory, i64 %size)
  br label %end
end:
  ret ptr %memory
}

; Asks Linux for large pages, as NumPy does for its arrays. A refusal changes nothing.
define private void @advise(ptr %memory, i64 %size) {
  %page = call ptr @llvm.ptrmask.p0.i64(ptr %memory, i64 -4096)
  call i32 @madvise(ptr %page, i64 %size, i32 14)
  ret void
}

define private ptr @aligned(ptr %memory) {
  %end = getelementptr i8, ptr %memory, i64 63
  %start = call ptr @llvm.ptrmask.p0.i64(ptr %end, i64 -64)
  ret ptr %start
}

; Calls a function of the interface. Its arguments are up to three pointers or numbers.
define private ptr @ask(ptr %frame, i64 %function, i64 %size, ptr %a, ptr %b, ptr %c) {
  %request = alloca %Request
  %r1 = insertvalue %Request zeroinitializer, i64 %size, 0
  %r2 = insertvalue %Request %r1, ptr %a, 2
  %r3 = insertvalue %Request %r2, ptr %b, 3
  %r4 = insertvalue %Request %r3, ptr %c, 4
  store %Request %r4, ptr %request
  %api = call ptr @field(ptr %frame, i64 ${CallFrame.api})
  %method = call ptr @field(ptr %api, i64 %function)
  %answer = call ptr %method(ptr %request)
  ret ptr %answer
}

; Destroys the error if there is one. The caller then does the work that a helper would have done.
define private i1 @failed(ptr %frame, ptr %error) {
  %bad = icmp ne ptr %error, null
  br i1 %bad, label %destroy, label %end
destroy:
  call ptr @ask(ptr %frame, i64 ${Api.Error_Destroy}, i64 ${Error_Destroy_Args}, ptr %error, ptr null, ptr null)
  br label %end
end:
  ret i1 %bad
}

define private void @drain(ptr %job, ptr %memory) {
start:
  %fields = load %Fields, ptr %job
  %chunks = extractvalue %Fields %fields, 3
  %frame = extractvalue %Fields %fields, 4
  %work = extractvalue %Fields %fields, 5
  %lock = extractvalue %Fields %fields, 7
  %finished = getelementptr %Job, ptr %job, i32 0, i32 1
  %scratch = call ptr @aligned(ptr %memory)
  br label %claim
claim:
  %chunk = atomicrmw add ptr %job, i64 1 seq_cst
  %more = icmp slt i64 %chunk, %chunks
  br i1 %more, label %run, label %end
run:
  call void %work(ptr %frame, ptr %scratch, i64 %chunk, i64 %chunks)
  %before = atomicrmw add ptr %finished, i64 1 seq_cst
  %after = add i64 %before, 1
  %last = icmp eq i64 %after, %chunks
  br i1 %last, label %wake, label %claim
wake:
  call void @PyThread_release_lock(ptr %lock)
  br label %end
end:
  ret void
}

define private void @leave(ptr %job) {
  %holders = getelementptr %Job, ptr %job, i32 0, i32 2
  %before = atomicrmw sub ptr %holders, i64 1 seq_cst
  %last = icmp eq i64 %before, 1
  br i1 %last, label %destroy, label %end
destroy:
  %place = getelementptr %Job, ptr %job, i32 0, i32 7
  %lock = load ptr, ptr %place
  call void @PyThread_release_lock(ptr %lock)
  call void @PyThread_free_lock(ptr %lock)
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

; It takes on the caller's floating-point settings, so that subnormals fare alike on every thread.
define private void @help(ptr %job) {
  %own = alloca [512 x i8], align 16
  %place = getelementptr %Job, ptr %job, i32 0, i32 6
  %bytes = load i64, ptr %place
  %memory = call ptr @working_memory(i64 %bytes)
  %none = icmp eq ptr %memory, null
  br i1 %none, label %end, label %run
run:
  %settings = getelementptr %Job, ptr %job, i32 0, i32 8
  call i32 @fegetenv(ptr %own)
  call i32 @fesetenv(ptr %settings)
  call void @drain(ptr %job, ptr %memory)
  call i32 @fesetenv(ptr %own)
  call void @free(ptr %memory)
  br label %end
end:
  call void @leave(ptr %job)
  ret void
}

; Fresh memory costs more in faults on small pages than the arithmetic does.
define private void @ask_for_large_pages(ptr %frame, ptr %lengths) {
start:
  %place = getelementptr i8, ptr %frame, i64 ${CallFrame.rets.size}
  %count = load i64, ptr %place
  %results = call ptr @field(ptr %frame, i64 ${CallFrame.rets.rets})
  br label %test
test:
  %i = phi i64 [0, %start], [%next, %measure], [%next, %advise]
  %next = add i64 %i, 1
  %more = icmp slt i64 %i, %count
  br i1 %more, label %measure, label %end
measure:
  %length.place = getelementptr i64, ptr %lengths, i64 %i
  %length = load i64, ptr %length.place
  %large = icmp sge i64 %length, 4194304
  br i1 %large, label %advise, label %test
advise:
  %offset = mul i64 %i, 8
  %buffer = call ptr @field(ptr %results, i64 %offset)
  %data = call ptr @field(ptr %buffer, i64 ${Buffer.data})
  call void @advise(ptr %data, i64 %length)
  br label %test
end:
  ret void
}

; Runs the chunks on XLA's threads, or gives false if it cannot start.
define private i1 @share(ptr %frame, ptr %work, i64 %bytes, i64 %wanted, ptr %memory) {
start:
  %count = alloca i64
  %context = call ptr @field(ptr %frame, i64 ${CallFrame.ctx})
  %error = call ptr @ask(ptr %frame, i64 ${Api.ThreadPool_NumThreads}, i64 ${ThreadPool_NumThreads_Args}, ptr %context, ptr %count, ptr null)
  %alone = call i1 @failed(ptr %frame, ptr %error)
  br i1 %alone, label %refuse, label %allocate
allocate:
  %job = call ptr @malloc(i64 1024)
  %no.job = icmp eq ptr %job, null
  br i1 %no.job, label %refuse, label %make.lock
make.lock:
  %lock = call ptr @PyThread_allocate_lock()
  %no.lock = icmp eq ptr %lock, null
  br i1 %no.lock, label %undo, label %prepare
prepare:
  %threads = load i64, ptr %count
  %several = mul i64 %threads, 16
  %chunks = call i64 @llvm.smin.i64(i64 %wanted, i64 %several)
  %workers = call i64 @llvm.smin.i64(i64 %wanted, i64 %threads)
  %j1 = insertvalue %Fields zeroinitializer, i64 %workers, 2
  %j2 = insertvalue %Fields %j1, i64 %chunks, 3
  %j3 = insertvalue %Fields %j2, ptr %frame, 4
  %j4 = insertvalue %Fields %j3, ptr %work, 5
  %j5 = insertvalue %Fields %j4, i64 %bytes, 6
  %j6 = insertvalue %Fields %j5, ptr %lock, 7
  store %Fields %j6, ptr %job
  %settings = getelementptr %Job, ptr %job, i32 0, i32 8
  call i32 @fegetenv(ptr %settings)
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %invite
invite:
  %invited = phi i64 [1, %prepare], [%next, %schedule], [%next, %declined]
  %next = add i64 %invited, 1
  %more = icmp slt i64 %invited, %workers
  br i1 %more, label %schedule, label %run
schedule:
  %refusal = call ptr @ask(ptr %frame, i64 ${Api.ThreadPool_Schedule}, i64 ${ThreadPool_Schedule_Args}, ptr %context, ptr @help, ptr %job)
  %refused = call i1 @failed(ptr %frame, ptr %refusal)
  br i1 %refused, label %declined, label %invite
declined:
  call void @leave(ptr %job)
  br label %invite
run:
  call void @drain(ptr %job, ptr %memory)
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  call void @leave(ptr %job)
  ret i1 true
undo:
  call void @free(ptr %job)
  br label %refuse
refuse:
  ret i1 false
}

; The call's one attribute starts with the chunks into which it is worth cutting, and the bytes of
; each result.
define ptr @jaxgauss_handle(ptr %frame, ptr %work, i64 %bytes) {
  %extension = call ptr @field(ptr %frame, i64 ${CallFrame.extension_start})
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %allocate, label %extended
extended:
  %type.place = getelementptr i8, ptr %extension, i64 ${Extension_Base.type}
  %type = load i32, ptr %type.place
  %asks = icmp eq i32 %type, 1
  br i1 %asks, label %describe, label %allocate
describe:
  %metadata = call ptr @field(ptr %extension, i64 ${Metadata_Extension.metadata})
  %version = getelementptr i8, ptr %metadata, i64 ${Metadata.api_version.major_version}
  store {i32, i32} {i32 0, i32 3}, ptr %version
  %traits = getelementptr i8, ptr %metadata, i64 ${Metadata.traits}
  store i32 0, ptr %traits
  ret ptr null
allocate:
  %memory = call ptr @working_memory(i64 %bytes)
  %none = icmp eq ptr %memory, null
  br i1 %none, label %exhausted, label %plan
exhausted:
  %error = call ptr @ask(ptr %frame, i64 ${Api.Error_Create}, i64 ${Error_Create_Args}, ptr @message, ptr inttoptr (i64 8 to ptr), ptr null)
  ret ptr %error
plan:
  %attributes = call ptr @field(ptr %frame, i64 ${CallFrame.attrs.attrs})
  %attribute = load ptr, ptr %attributes
  %numbers = call ptr @field(ptr %attribute, i64 ${Array.data})
  %wanted = load i64, ptr %numbers
  %large = icmp sgt i64 %wanted, 1
  br i1 %large, label %together, label %alone
together:
  %lengths = getelementptr i64, ptr %numbers, i64 1
  call void @ask_for_large_pages(ptr %frame, ptr %lengths)
  %shared = call i1 @share(ptr %frame, ptr %work, i64 %bytes, i64 %wanted, ptr %memory)
  br i1 %shared, label %end, label %alone
alone:
  %scratch = call ptr @aligned(ptr %memory)
  call void %work(ptr %frame, ptr %scratch, i64 0, i64 1)
  br label %end
end:
  call void @free(ptr %memory)
  ret ptr null
}
