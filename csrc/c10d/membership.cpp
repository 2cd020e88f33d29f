// Making a group: through a store, from another group, or from the handles that torch's
// reconfiguration exchanges.
#include <algorithm>
#include <numeric>

#include "backend.hpp"

namespace mscc {
namespace {

constexpr int kShrinkAborts = 1;  // torch's SHRINK_ABORT

// `options` says how the ranks find each other, unless `store` does.
std::shared_ptr<Handle> connect(c10d::Store *store, mscc_comm_options options,
                                const Backend::Options &given) {
    const auto &global = given.global_ranks_in_group;
    const std::vector<int32_t> jobRanks(global.begin(), global.end());
    std::vector<const char *> defaults(given.defaults.size() + 1);
    std::ranges::transform(given.defaults, defaults.begin(), &std::string::c_str);
    options.struct_size = sizeof options;
    options.high_priority = given.is_high_priority_stream ? 1 : 0;
    options.timeout_ms = millisecondsOf(given.timeout);
    options.beyond_job = given.beyond_job ? 1 : 0;
    options.name = given.group_name.c_str();
    const bool isDescribed = given.group_desc != "undefined" && given.group_desc != "default_pg";
    options.description = isDescribed ? given.group_desc.c_str() : nullptr;
    options.job_ranks = std::ssize(jobRanks) == options.world_size ? jobRanks.data() : nullptr;
    options.defaults = defaults.data();
    options.prepare_device = given.device + 1;
    return std::make_shared<Handle>(store, options);
}

mscc_comm_options placeOf(int rank, int size) {
    mscc_comm_options options{};
    options.rank = rank;
    options.world_size = size;
    return options;
}

template <class Items, class Item>
int positionOf(const Items &items, const Item &item) {
    return static_cast<int>(std::ranges::find(items, item) - items.begin());
}

template <class Ranks>
std::vector<uint64_t> globalRanksOf(const Ranks &ranks, const std::vector<uint64_t> &parents) {
    std::vector<uint64_t> global;
    global.reserve(ranks.size());
    for (const int rank : ranks)
        global.push_back(parents.empty() ? static_cast<uint64_t>(rank) : parents.at(rank));
    return global;
}

}  // namespace

Backend::Backend(c10d::Store &store, int rank, int size, const Options &options)
    : c10d::Backend(rank, size), options_(options), hasStore_(true) {
    adopt(connect(&store, placeOf(rank, size), options));
}

Backend::Backend(const Backend &parent, const std::vector<int32_t> &ranks,
                 std::optional<uint64_t> key, const Options &options)
    : c10d::Backend(positionOf(ranks, parent.rank_), static_cast<int>(ranks.size())),
      options_(options) {
    const auto comm = parent.handle_->get();
    mscc_comm_options place = placeOf(rank_, size_);
    place.parent = comm.get();
    place.parent_ranks = ranks.data();
    place.key = key.value_or(0);
    place.replaces_parent = key ? 0 : 1;
    adopt(connect(nullptr, place, options));
}

Backend::Backend(int rank, int size, const Options &options)
    : c10d::Backend(rank, size), options_(options) {
    adopt(std::make_shared<Handle>(
        "the group was made with enable_reconfigure, and has yet to be reconfigured"));
}

// `given` may be null, or another backend's.
Backend::Options Backend::optionsOfChild(
    const c10::intrusive_ptr<c10d::Backend::Options> &given) const {
    Options options = options_;
    if (given) options.timeout = given->timeout;
    if (const auto *ours = dynamic_cast<const Options *>(given.get())) {
        options.is_high_priority_stream = ours->is_high_priority_stream;
        options.defaults = ours->defaults;
    }
    return options;
}

c10::intrusive_ptr<c10d::Backend> Backend::split(
    const c10::intrusive_ptr<c10d::Store> &store, const std::vector<int> &ranks,
    const c10::intrusive_ptr<c10d::Backend::Options> &given) {
    const int own = positionOf(ranks, rank_), size = static_cast<int>(ranks.size());
    if (own == size) return nullptr;
    if (auto child = splitChild_.lock(); child && store == splitStore_) return child;
    for (const int rank : ranks) {
        require(rank >= 0 && rank < size_, "split_ranks holds ", rank,
                ", but the parent's ranks are 0 to ", size_ - 1);
    }
    Options options = optionsOfChild(given);
    options.group_name = given->group_name;
    options.group_desc = given->group_desc;
    options.global_ranks_in_group = globalRanksOf(ranks, options_.global_ranks_in_group);
    const uint64_t key = std::hash<std::string>()(options.group_name);
    auto child = hasStore_ ? c10::make_intrusive<Backend>(*store, own, size, options)
                           : c10::make_intrusive<Backend>(*this, ranks, key, options);
    splitStore_ = store;
    splitChild_ = c10::weak_intrusive_ptr<c10d::Backend>(child);
    return child;
}

// The child of the default group is numbered afresh, and any other keeps its global ranks.
c10::intrusive_ptr<c10d::Backend> Backend::shrink(
    const std::vector<int64_t> &excluded, int flags,
    const c10::intrusive_ptr<c10d::Backend::Options> &given) {
    std::vector<int32_t> ranks(size_);
    std::iota(ranks.begin(), ranks.end(), 0);
    for (const int64_t rank : excluded) {
        require(rank >= 0 && rank < size_ && rank != rank_, "ranks_to_exclude holds ", rank,
                ", which is not another rank of the group");
        ranks[rank] = -1;
    }
    std::erase(ranks, -1);
    Options options = optionsOfChild(given);
    if (!options.global_ranks_in_group.empty())
        options.global_ranks_in_group = globalRanksOf(ranks, options_.global_ranks_in_group);
    handle_->acknowledge((flags & kShrinkAborts) != 0);
    return c10::make_intrusive<Backend>(*this, ranks, std::nullopt, options);
}

std::vector<int32_t> Backend::lostRanks() const {
    std::vector<int32_t> ranks(size_);
    ranks.resize(mscc_comm_lost_ranks(handle_->get().get(), ranks.data(), ranks.size()));
    return ranks;
}

uint64_t Backend::hash() const {
    return mscc_comm_hash(handle_->get().get());
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
// An mscc_root_id_create in hexadecimal.
c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
    std::call_once(hasRootId_, [this] {
        mscc_unique_id id;
        raiseUnlessOk(mscc_root_id_create(&id));
        for (const unsigned char byte : id.bytes)
            rootId_ += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    });
    return rootId_;
}

WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions &opts) {
    auto handles =
        std::visit([](const auto &all) { return std::vector<std::string>(all.begin(), all.end()); },
                   opts.handles);
    if (opts.handles.index() == 0) std::ranges::sort(handles);  // a set
    const int own = positionOf(handles, get_reconfigure_handle()),
              size = static_cast<int>(handles.size());
    require(own != size, "handles lacks this rank's own");
    mscc_unique_id root;
    require(handles[0].size() == rootId_.size() &&
                handles[0].find_first_not_of("0123456789abcdef") == std::string::npos,
            "the first of the handles is not one of this backend");
    for (size_t i = 0; i < sizeof root.bytes; i++)
        root.bytes[i] =
            static_cast<unsigned char>(std::stoi(handles[0].substr(2 * i, 2), nullptr, 16));

    handle_->abort();
    options_.global_ranks_in_group.clear();
    Options options = options_;
    options.timeout = opts.timeout.value_or(options_.timeout);
    mscc_comm_options place = placeOf(own, size);
    place.root = &root;
    place.key = static_cast<uint64_t>(opts.uuid);
    adopt(connect(nullptr, place, options));
    setTimeout(options_.timeout);
    rank_ = own;
    size_ = size;
    hasStore_ = hasGpuCollectives_ = false;
    usedGpu_ = -1;
    sequence_ = 0;
    return c10::make_intrusive<BundleWork>(nullptr);
}
#endif

}  // namespace mscc
