// Run a compiled model that takes one float32 tensor and returns one, with no Python.
//
//   run_model model.so input.bin output.bin 1 900 256
//
// The .bin files hold raw float32 values in row-major order. The last arguments are the input's shape.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

using tvm::ffi::Module;
using tvm::ffi::Tensor;

constexpr DLDevice kCpu{kDLCPU, 0};
constexpr DLDataType kFloat32{kDLFloat, 32, 1};
constexpr int kPooledAllocator = 2;

struct AlignedMemory {
  static constexpr std::align_val_t kAlignment{64};
  void AllocData(DLTensor* tensor) { tensor->data = operator new(tvm::ffi::GetDataSize(*tensor), kAlignment); }
  void FreeData(DLTensor* tensor) { operator delete(tensor->data, kAlignment); }
};

// A virtual machine runs one call at a time. Make one for each thread; they share the library's weights.
Module StartMachine(const Module& library) {
  Module machine = library->GetFunction("vm_load_executable").value()().cast<Module>();
  machine->GetFunction("vm_initialization").value()(static_cast<int>(kDLCPU), 0, kPooledAllocator);
  return machine;
}

Tensor ReadTensor(const std::string& path, const std::vector<int64_t>& shape) {
  Tensor tensor = Tensor::FromNDAlloc(AlignedMemory(), tvm::ffi::Shape(shape), kFloat32, kCpu);
  size_t bytes = tvm::ffi::GetDataSize(tensor);
  if (std::filesystem::file_size(path) != bytes) {
    throw std::runtime_error(path + " must hold " + std::to_string(bytes) + " bytes for that shape");
  }
  std::ifstream file(path, std::ios::binary);
  if (!file.read(static_cast<char*>(tensor.data_ptr()), bytes)) throw std::runtime_error("cannot read " + path);
  return tensor;
}

void WriteTensor(const std::string& path, const Tensor& tensor) {
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(tensor.data_ptr()) + tensor.byte_offset(), tvm::ffi::GetDataSize(tensor));
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
}

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: run_model model.so input.bin output.bin SIZE...");
  std::vector<int64_t> shape;
  for (int i = 4; i < argc; ++i) shape.push_back(std::stoll(argv[i]));

  Module library = Module::LoadFromFile(std::filesystem::absolute(argv[1]).string());
  tvm::ffi::Function model = StartMachine(library)->GetFunction("main").value();
  // A model with several outputs returns a tvm::ffi::Array<Tensor>.
  Tensor output = model(ReadTensor(argv[2], shape)).cast<Tensor>();
  if (output.dtype() != kFloat32) throw std::runtime_error("the output is not float32");
  WriteTensor(argv[3], output);

  std::cout << "Wrote " << output.numel() << " values to " << argv[3] << "\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << "\n";
  return 1;
}
