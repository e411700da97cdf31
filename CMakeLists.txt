cmake_minimum_required(VERSION 3.24)
project(chroma3d LANGUAGES CXX)
