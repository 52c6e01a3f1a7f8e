// The simulated machine: cards, their memory, and streams of work on the host's monotonic clock.
// It knows nothing of torch, and nothing of CUDA's API, which cudart.cpp and nvml.cpp put on top.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace sim {

using Seconds = double;
using Work = std::function<void()>;

// About a Tesla T4 on PCIe 3. These are assumptions: docs/gpu-testing.md says where each is from.
namespace t4 {
constexpr char kName[] = "Simulated T4";
constexpr int kMajor = 7, kMinor = 5;
constexpr size_t kMemory = size_t{15} << 30;
constexpr size_t kContextMemory = size_t{300} << 20;
constexpr double kClockRate = 1.5e9;
constexpr double kFloatRate = 4e12, kHalfRate = 20e12;  // operations a second
constexpr double kMemoryRate = 250e9, kPinnedRate = 12e9, kPageableRate = 6e9;  // bytes a second
constexpr Seconds kShortestKernel = 2e-6, kLaunchCall = 4e-6;
constexpr size_t kQueueDepth = 1024;        // launches, after which the host blocks
constexpr size_t kStagedUpload = 64 << 10;  // pageable uploads up to this size return at once
constexpr Seconds kUtilizationPeriod = 1.0 / 6;
}  // namespace t4

// Tests read and write these two through ctypes, so their layouts are repeated in card.py.
struct Counts {
  std::atomic<long> launches, uploads, upload_bytes, downloads, syncs;
};
struct Settings {
  bool compute_values = true;  // if not, kernels only take time, and tensors hold garbage
  unsigned long long throttle_reasons = 0;
};
extern "C" Counts sim_counts;
extern "C" Settings sim_settings;

// While an operator is rehearsed, torch's own CUDA code runs for its checks, allocations and
// launches, but must not touch any data. operators.cpp supplies the values afterwards.
struct Rehearsal {
  int launches = 0;
  bool read_results = false;  // as `nonzero` does for its size; what it read was worthless
};
// This thread's rehearsal, or null.
Rehearsal*& rehearsal();

// What a stream was given during a capture.
struct Graph {
  std::vector<Work> work;
  Seconds duration = 0;
  size_t nodes = 0;
  bool is_invalid = false;  // something was called that a capture forbids
};

struct Stream {
  int card = 0;
  Seconds free_at = 0;            // when all that it has been given will be done
  std::deque<Seconds> in_flight;  // when each launch will be done
  Graph* capture = nullptr;
};

struct Interval {
  Seconds begin, end;
};

struct Card {
  bool has_context = false;
  size_t allocated = 0;
  std::deque<Stream> streams;  // the default stream comes first
  std::deque<Interval> busy;   // when kernels ran lately, or will run
};

// Where an address lies: a card's index, or one of these.
constexpr int kPinned = -1, kPageable = -2;

enum class Engine { kCompute, kCopy };

Seconds now();

// One for each process, and safe to use from any thread.
class Machine {
 public:
  static Machine& get();

  int card_count() const { return cards_.size(); }
  static std::array<unsigned char, 16> uuid(int card);
  void create_context(int card);
  bool has_context(int card);

  // Memory. `allocate` gives null when the card is full.
  void* allocate(size_t bytes, int place);
  void release(void* address);
  int place_of(const void* address);
  size_t memory_used(int card);

  // Streams.
  Stream& default_stream(int card);
  Stream& create_stream(int card);
  Seconds free_at(const Stream& stream);
  Seconds free_at(int card);
  void hold_until(Stream& stream, Seconds time);

  // Takes up the stream's next `duration`, in so many launches. Blocks while its queue is full.
  void occupy(Stream& stream, Engine engine, Seconds duration, int launches);
  // Counts kernel launches, each of which takes a little time.
  void launch(Stream& stream, int kernels, Seconds duration = 0);
  // Has `work` done once the stream gets this far.
  void enqueue(Stream& stream, Work work);
  // Does the work of all streams that is due by `time`, in order, without waiting for the clock.
  void catch_up(Seconds time);
  // Spins until `time`, as CUDA does. False if any work has failed since the last wait.
  bool wait_until(Seconds time);

  // The share of the last whole period in which a kernel ran. Copies do not count.
  double utilization(int card);

 private:
  struct Allocation {
    size_t bytes;
    int place;
  };

  Machine();
  void note_busy(Card& card, Interval interval);

  std::recursive_mutex mutex_;
  std::vector<Card> cards_;
  std::map<const char*, Allocation> allocations_;
  std::multimap<Seconds, Work> agenda_;
  bool is_catching_up_ = false;
  bool has_failed_ = false;
};

// The stream behind one of CUDA's handles, of which null is the current card's default stream.
Stream& stream_of(void* handle);

}  // namespace sim
