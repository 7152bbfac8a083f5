# headwise::engine: attention, the multi-head layer and their kernels.

foreach(folder IN ITEMS platform core cpu reference attention layer)
  headwise_add_folder(engine ${folder})
endforeach()
headwise_add_kernels(engine cpu/kernels)
headwise_add_library(headwise_engine engine ${engine_objects})

# Only a program that calls this file needs the CUDA library, so it must stay an object of its own.
set_source_files_properties(src/engine/attention/cuda.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(headwise_engine_attention PRIVATE
  HEADWISE_VERSION="${PROJECT_VERSION}" HEADWISE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_include_directories(headwise_engine_cpu PRIVATE ${generated_headers})

# The products' many tiles take as long as all the other kernels, and so compile beside them.
set(products src/engine/cpu/kernels/gemm/product.cpp src/engine/cpu/kernels/gemm/packed_product.cpp)
set_source_files_properties(${products} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(HEADWISE_SANITIZE)
  # These checks would take minutes to compile there. ASan still checks every access.
  set_source_files_properties(${products} PROPERTIES
    COMPILE_OPTIONS "-fno-sanitize=null,alignment,pointer-overflow,object-size;-fno-sanitize-address-use-after-scope")
endif()
